// The dialog in which a model or a preset is searched for and chosen.

const picker = part('picker');
const offersInView = () => [...picker.querySelectorAll('.rwf-offer:not([hidden])')];
let offersLoaded = Promise.resolve();

/** Opens the dialog for "model" or "preset". `offers` resolves to the HTML of the list. */
function openPicker(kind, offers) {
    picker.querySelector('h2').textContent = `Choose a ${kind}`;
    part('typed').dataset.do = kind;
    part('search').value = '';
    part('offers').textContent = 'Looking at the disk…';
    filterOffers();
    picker.showModal();
    offersLoaded = offers.then(
        (html) => { part('offers').innerHTML = html; filterOffers(); },
        (error) => { part('offers').textContent = error.message; },
    );
}

/** Shows the offers that hold every typed word. Without any, what is typed may be a path or a file's name. */
function filterOffers() {
    const typed = part('search').value.trim();
    const words = typed.toLowerCase().split(/\s+/);
    const offers = [...part('offers').children];
    for (const offer of offers) offer.hidden = !words.every((word) => offer.textContent.toLowerCase().includes(word));
    part('typed').hidden = !typed || offers.some((offer) => !offer.hidden);
    part('typed').dataset.value = typed;
    part('typed').textContent = `Nothing listed matches. Use "${typed}"`;
}

part('search').addEventListener('input', filterOffers);
picker.addEventListener('click', (event) => { if (event.target === picker) picker.close(); });
picker.addEventListener('keydown', async (event) => {
    const step = {ArrowDown: 1, ArrowUp: -1}[event.key];
    if (step) {
        event.preventDefault();
        const stops = [part('search'), ...offersInView()];
        stops[stops.indexOf(document.activeElement) + step]?.focus();
    } else if (event.key === 'Enter' && event.target === part('search') && !event.isComposing) {
        event.preventDefault();
        await offersLoaded;
        const typed = part('search').value.trim().toLowerCase();
        const offers = picker.open ? offersInView() : [];
        (offers.find((offer) => offer.dataset.value === typed) ?? offers[0])?.click();
    }
});
