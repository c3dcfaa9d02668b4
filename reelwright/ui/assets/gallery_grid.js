// The Gallery tab's list and grid.
//
// `latest` is the server's answer, and `listed` the ids that the user is paging through. The two may differ: `listed`
// follows only when that moves nothing which the user is working with.

const PAGE = 24;
const POLL_MS = 2000;
const IDLE_MS = 3000;  // after so long without a key or a touch, new videos may move the grid
const TYPING_MS = 150;
const STORAGE_KEY = 'reelwright-gallery-1';

const grid = part('grid');
const filters = part('filters');
const tiles = new Map();  // by id
const selected = new Set();
const stored = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
const query = {search: '', show: 'all', model: '', lora: '', hours: 0, ...stored.query};
let page = stored.page ?? 0;
let latest = {digest: '', ids: [], states: {}, counts: {}, models: [], loras: [], unread: 0};
let listed = [];
let current = null;  // the id that the keys act on, and that the viewer shows
let anchor = null;  // the id that was last selected or deselected, where a range starts
let changes = 0;  // counts the user's changes, so that an answer from before one is not shown
let lastTouched = 0;
let playsAll = false;
let mustFollow = true;

const count = (number, noun) => `${number.toLocaleString('en')} ${noun}${number === 1 ? '' : 's'}`;
const pageOf = (ids) => ids.slice(page * PAGE, (page + 1) * PAGE);
const pageCount = () => Math.max(Math.ceil(listed.length / PAGE), 1);
const idOf = (node) => node.closest('.rwg-tile')?.dataset.id;

function isUserBusy() {
    const isPointing = matchMedia('(hover: hover)').matches && grid.matches(':hover');
    const isScrolled = grid.getBoundingClientRect().top < 0;
    const isAtWork = page > 0 || selected.size > 0 || element.querySelector('dialog[open], .rwg-tile :focus-visible');
    return isPointing || isScrolled || isAtWork || Date.now() - lastTouched < IDLE_MS;
}

/** Asks the server. With `follow`, the grid then shows its answer whatever that moves. */
function refresh(follow = false) {
    mustFollow ||= follow;
    const changesBefore = changes;
    return inTurn(async () => {
        if (changes !== changesBefore) return;
        try {
            const view = await call('gallery/view', {query, known: latest.digest});
            if (changes !== changesBefore) return;
            latest = view ?? latest;
            const onlyGrows = listed.every((id, index) => latest.ids[index] === id);
            if (mustFollow || onlyGrows || !isUserBusy()) listed = latest.ids;
            mustFollow = false;
            part('problem').textContent = latest.problem ?? '';
            await showPage();
        } catch (error) {
            part('problem').textContent = error.message;
        }
    });
}

/** Notes a change by the user, which outdates the answers that are on their way. */
function changed() {
    changes += 1;
    latest.digest = '';
}

function setQuery(values) {
    Object.assign(query, values);
    page = 0;
    selected.clear();
    changed();
    refresh(true);
}

async function showPage() {
    if (!latest.unread) page = Math.min(page, pageCount() - 1);
    const missing = pageOf(listed).filter((id) => !tiles.has(id) && latest.states[id]);
    if (missing.length) {
        const found = await call('gallery/tiles', {ids: missing});
        for (const [id, html] of Object.entries(found)) if (!tiles.has(id)) tiles.set(id, fromHtml(html));
    }
    const ids = pageOf(listed).filter((id) => tiles.has(id));
    for (const [id, tile] of tiles) {
        if (ids.includes(id)) continue;
        stop(tile);
        tiles.delete(id);
    }
    arrange(grid, ids.map((id) => tiles.get(id)));
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({query, page}));
    paint();
}

/** Shows all that can change without the grid moving. */
function paint() {
    const stopOfTab = tiles.has(current) ? current : grid.firstElementChild?.dataset.id;
    for (const [id, tile] of tiles) {
        showState(tile, id);
        tile.querySelector('input').checked = selected.has(id);
        tile.querySelector('.rwg-picture').tabIndex = id === stopOfTab ? 0 : -1;
        if (playsAll && !viewer.open && latest.states[id]) play(tile);
        else if (viewer.open || !tile.matches(':hover, :has(:focus-visible)')) stop(tile);
    }
    paintFilters();
    paintPlace();
    paintViewer();
    part('selection').hidden = selected.size === 0;
    part('selection').dataset.state = query.show;
    part('selected').textContent = `${selected.size.toLocaleString('en')} selected`;
}

function showState(node, id) {
    const state = node.dataset.state = latest.states[id] ?? 'gone';
    node.querySelector('.rwg-keep').ariaPressed = state === 'kept';
    node.querySelector('.rwg-reject').ariaPressed = state === 'rejected';
}

function paintFilters() {
    const {unsorted = 0, kept = 0, rejected = 0, trash = 0} = latest.counts;
    const counts = {all: unsorted + kept + rejected, unsorted, kept, rejected, trash};
    for (const button of part('shows').children) {
        button.ariaPressed = button.dataset.show === query.show;
        button.firstElementChild.textContent = counts[button.dataset.show].toLocaleString('en');
    }
    for (const [key, names] of [['model', latest.models], ['lora', latest.loras]]) {
        const select = filters.elements[key];
        const offered = [...new Set([...names, query[key]])].filter(Boolean);
        if (offered.join() !== [...select.options].slice(1).map((option) => option.value).join()) {
            select.replaceChildren(select.options[0], ...offered.map((name) => new Option(name, name)));
            select.value = query[key];
        }
    }
}

function paintPlace() {
    const known = new Set(listed);
    const arrivals = latest.ids.filter((id) => !known.has(id)).length;
    part('arrivals').textContent = arrivals ? `${arrivals.toLocaleString('en')} new` : '';
    const reading = latest.unread ? ` · reading ${count(latest.unread, 'more file')}` : '';
    part('place').textContent = `Page ${page + 1} of ${pageCount()}${reading}`;
    part('newer').disabled = page === 0;
    part('older').disabled = page >= pageCount() - 1;
    part('select-all').disabled = part('play-all').disabled = listed.length === 0;
    part('pager').hidden = pageCount() === 1 && !latest.unread;
    const empty = part('empty');
    empty.hidden = Boolean(listed.length || latest.unread || latest.problem);
    [empty.children[0].textContent, empty.children[1].textContent] = emptyWords();
}

function emptyWords() {
    const isFiltered = query.search || query.model || query.lora || query.hours;
    if (query.show === 'trash' && !isFiltered) return ['The trash is empty', 'A deleted video waits here.'];
    if (Object.keys(latest.states).length) return ['No videos match', 'Change the search or the filters.'];
    return ['No videos yet', 'Each video in the output folder shows here as soon as it is made.'];
}

/** Makes a video the current one, and turns to its page. */
async function goTo(id) {
    current = id;
    page = Math.floor(Math.max(listed.indexOf(id), 0) / PAGE);
    paintViewer();
    await showPage().catch(showError);
    if (!viewer.open && current === id) tiles.get(id)?.querySelector('.rwg-picture').focus();
}

function step(places) {
    const index = Math.min(Math.max(listed.indexOf(current) + places, 0), listed.length - 1);
    if (listed.length) goTo(listed[index]);
}

async function turnPage(pages) {
    await goTo(listed[Math.min(Math.max(page + pages, 0), pageCount() - 1) * PAGE]);
    element.scrollIntoView({block: 'start'});
}

function play(tile) {
    if (tile.querySelector('video')) return;
    const options = {src: `gallery/video/${tile.dataset.id}`, muted: true, loop: true, playsInline: true};
    const video = Object.assign(document.createElement('video'), options);
    tile.querySelector('.rwg-picture').append(video);
    video.play().catch(() => {});
}

function stop(tile) {
    const video = tile.querySelector('video');
    if (video) unload(video);
    video?.remove();
}

/** Selects or deselects a video. With `isRange`, so are all between it and the anchor. */
function select(id, isRange) {
    const ends = [listed.indexOf(id), listed.indexOf(isRange && listed.includes(anchor) ? anchor : id)];
    const wanted = !selected.has(id);
    for (const each of listed.slice(Math.min(...ends), Math.max(...ends) + 1)) {
        if (wanted) selected.add(each);
        else selected.delete(each);
    }
    current = anchor = id;
    paint();
}

function connectGrid() {
    let typing;
    for (const key of ['search', 'hours']) filters.elements[key].value = query[key];
    filters.addEventListener('submit', (event) => event.preventDefault());
    filters.addEventListener('input', () => {
        const values = Object.fromEntries(new FormData(filters));
        clearTimeout(typing);
        typing = setTimeout(() => setQuery({...values, hours: Number(values.hours)}), TYPING_MS);
    });
    grid.addEventListener('click', (event) => {
        if (event.target.matches('input')) select(idOf(event.target), event.shiftKey);
    });
    grid.addEventListener('focusin', (event) => {
        if (!viewed) current = idOf(event.target);  // a viewer that closes gives the focus to the tile that opened it
    });
    for (const [start, end] of [['pointerover', 'pointerout'], ['focusin', 'focusout']]) {
        grid.addEventListener(start, (event) => {
            if (idOf(event.target) && event.pointerType !== 'touch') play(event.target.closest('.rwg-tile'));
        });
        grid.addEventListener(end, (event) => {
            const tile = event.target.closest('.rwg-tile');
            if (tile && !playsAll && !tile.contains(event.relatedTarget)) stop(tile);
        });
    }
    for (const name of ['pointerdown', 'keydown', 'wheel']) {
        element.addEventListener(name, () => { lastTouched = Date.now(); }, {passive: true});
    }
    new ResizeObserver(() => { if (!isInView()) tiles.forEach(stop); }).observe(part('sentinel'));
    keepRefreshing(refresh, () => (latest.unread ? 0 : POLL_MS));
}
