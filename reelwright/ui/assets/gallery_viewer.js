// The gallery's two dialogs: the viewer, which shows the current video and its settings, and the form of finishing.

const viewer = part('viewer');
const screen = viewer.querySelector('video');
const finisher = part('finisher');
const finishForm = finisher.querySelector('form');
let viewed = null;  // the id whose video is loaded
let toFinish = [];

function openViewer(id) {
    current = id;
    viewer.showModal();
    viewer.focus();
    paint();
}

/** Closes the viewer, and puts the focus on the tile of the video that it showed. */
function closeViewer() {
    viewer.close();
    unloadViewer();
    element.append(part('message'));
    if (isInView() && listed.includes(current)) goTo(current);
}

function paintViewer() {
    if (!viewer.open) return;
    const index = listed.indexOf(current);
    if (index < 0) return closeViewer();
    showState(viewer, current);
    part('position').textContent = `${(index + 1).toLocaleString('en')} of ${listed.length.toLocaleString('en')}`;
    part('previous').ariaDisabled = index === 0;
    part('next').ariaDisabled = index === listed.length - 1;
    if (viewed !== current) load(current);
}

async function load(id) {
    viewed = id;
    screen.poster = `gallery/thumbnail/${id}`;
    screen.src = `gallery/video/${id}`;
    screen.play().catch(() => {});
    part('download').href = `gallery/file/${id}`;
    const details = part('details');
    try {
        const html = await call(`gallery/details/${id}`);
        if (viewed === id) details.innerHTML = html;
    } catch (error) {
        if (viewed === id) details.textContent = error.message;
    }
    part('reuse').disabled = !details.querySelector('[data-has-record=True]');
}

function unloadViewer() {
    unload(screen);
    viewed = null;
}

async function openFinisher(ids) {
    toFinish = ids;
    part('finish-title').textContent = `Finish ${count(ids.length, 'video')}`;
    part('finish-problem').textContent = '';
    for (const [key, names] of Object.entries(await call('gallery/finishing'))) {
        const select = finishForm.elements[key];
        const chosen = names.includes(select.value) ? select.value : '';
        select.replaceChildren(new Option('Default', ''), ...names.map((name) => new Option(name, name)));
        select.value = chosen;
    }
    finisher.showModal();
}

async function submitFinishing(event) {
    event.preventDefault();
    const submit = part('finish-submit');
    if (submit.ariaDisabled === 'true') return;
    submit.ariaDisabled = true;
    try {
        const options = Object.fromEntries([...new FormData(finishForm)].filter(([, value]) => value.trim()));
        if (options.audio === 'track') {
            const [file] = part('track').querySelector('input').files;
            if (!file) throw new Error('Choose the file of the sound track.');
            options.audio = (await upload(file)).path;
        }
        const jobs = await call('gallery/finish', {ids: toFinish, options});
        finisher.close();
        say(jobs.length === 1 ? `Job ${jobs[0]} is in the queue.` : `${count(jobs.length, 'job')} are in the queue.`);
    } catch (error) {
        part('finish-problem').textContent = error.message;
    }
    submit.ariaDisabled = false;
}

function connectDialogs() {
    viewer.addEventListener('close', () => { if (viewed && !viewer.open) closeViewer(); });  // as by a phone's Back
    viewer.addEventListener('click', (event) => {
        const {left, right, top, bottom} = viewer.getBoundingClientRect();
        const isOutside = event.x < left || event.x > right || event.y < top || event.y > bottom;
        if (event.target === viewer && isOutside && event.detail === 1) closeViewer();
    });
    screen.addEventListener('error', () => say('The browser cannot play this video. Try Download.', {isError: true}));
    finishForm.addEventListener('submit', submitFinishing);
    finishForm.elements.audio.addEventListener('change', (event) => {
        part('track').hidden = event.target.value !== 'track';
    });
}
