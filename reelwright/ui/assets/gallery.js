// The Gallery tab's actions, and the buttons and keys that call them.
// It runs in one scope with requests.js, gallery_grid.js and gallery_viewer.js.

const MESSAGE_MS = 15000;
const undos = [];  // a function for each change, which takes it back
let messageTimer;

function say(text, {canUndo = false, isError = false} = {}) {
    const message = part('message');
    (viewer.open ? viewer : element).append(message);  // all that is outside an open dialog is inert
    message.firstElementChild.textContent = text;
    message.firstElementChild.classList.toggle('rw-error', isError);
    message.lastElementChild.hidden = !canUndo;
    message.hidden = false;
    clearTimeout(messageTimer);
    messageTimer = setTimeout(() => { message.hidden = true; }, MESSAGE_MS);
}

const showError = (error) => say(error.message, {isError: true});

/** The videos that a button or a key means: its own tile's, the viewer's, the selected ones, or the current one. */
function targets(button) {
    if (button && idOf(button)) return [idOf(button)];
    if (selected.size && !viewer.open) return [...selected];
    return listed.includes(current) ? [current] : [];
}

/** Sends a change, calls `then` with the answer, and refreshes. After a failure the grid shows what is true. */
function send(route, body, then) {
    changed();
    inTurn(() => call(`gallery/${route}`, body).then(then)).then(() => refresh(), (error) => {
        showError(error);
        refresh(true);
    });
}

/** Keeps or rejects videos. If all have that verdict already, it is taken away. */
function judge(ids, wanted) {
    ids = ids.filter((id) => latest.states[id] && latest.states[id] !== 'trash');
    if (!ids.length) return;
    const verdict = ids.every((id) => latest.states[id] === wanted) ? 'unsorted' : wanted;
    const verdicts = Object.fromEntries(ids.map((id) => [id, verdict]));
    Object.assign(latest.states, verdicts);
    send('judge', {verdicts}, (before) => {
        undos.push(() => send('judge', {verdicts: before}, () => undone(ids[0])));
        part('message').hidden = true;  // its Undo would now mean this verdict
        if (ids.length > 1) say(`${count(Object.keys(before).length, 'video')} ${verdict}.`, {canUndo: true});
    });
    paint();
    if (viewer.open && verdict !== 'unsorted') step(1);
}

/** Takes videos off the list at once, and has the server delete or restore them. */
function move(ids, route, done, opposite) {
    if (!ids.length) return;
    const leaving = new Set(ids);
    const before = listed;
    const index = listed.indexOf(current);
    listed = listed.filter((id) => !leaving.has(id));
    for (const id of ids) selected.delete(id);
    for (const id of ids) if (tiles.has(id)) stop(tiles.get(id));
    if (leaving.has(viewed)) unloadViewer();
    const next = before.slice(Math.max(index, page * PAGE)).find((id) => !leaving.has(id));
    goTo(next ?? listed.at(-1));
    send(route, {ids}, (moved) => {
        const canUndo = Boolean(opposite && moved.ids.length);
        if (canUndo) undos.push(() => send(opposite, {ids: moved.ids}, movedBack));
        mustFollow ||= Boolean(moved.problem);
        say(moved.problem ?? `${count(moved.ids.length, 'video')} ${done}.`, {canUndo, isError: Boolean(moved.problem)});
    });
}

function movedBack({ids, problem}) {
    if (problem) throw new Error(problem);
    undone(ids[0], true);
}

/** Says that a change is undone, and goes to its first video. */
function undone(id, follow = false) {
    say('Undone.');
    refresh(follow).then(() => { if (listed.includes(id)) goTo(id); });
}

function destroy(ids) {
    const question = `Delete ${count(ids.length, 'video')} for good? This cannot be undone.`;
    if (ids.length && confirm(question)) move(ids, 'destroy', 'deleted for good');
}

/** Selects all that match. A video that was kept under Rejected is still listed there, but no longer matches. */
function selectAll() {
    for (const id of listed) if (query.show === 'all' || latest.states[id] === query.show) selected.add(id);
    paint();
}

function toForm(action) {
    trigger('click', {action, id: current});
    closeViewer();
}

const actions = {
    show: (button) => setQuery({show: button.dataset.show}),
    arrivals: () => { page = 0; refresh(true); },
    newer: () => turnPage(-1),
    older: () => turnPage(1),
    playAll: (button) => { button.ariaPressed = playsAll = !playsAll; paint(); },
    selectAll,
    selectNone: () => { selected.clear(); paint(); },
    open: (button, event) => {
        const selects = event.shiftKey || event.ctrlKey || event.metaKey;
        if (selects) select(idOf(button), event.shiftKey);
        else openViewer(idOf(button));
    },
    close: () => (finisher.open ? finisher.close() : closeViewer()),
    previous: () => step(-1),
    next: () => step(1),
    keep: (button) => judge(targets(button), 'kept'),
    reject: (button) => judge(targets(button), 'rejected'),
    delete: (button) => { if (query.show !== 'trash') move(targets(button), 'delete', 'moved to the trash', 'restore'); },
    restore: (button) => move(targets(button), 'restore', 'restored', 'delete'),
    destroy: (button) => destroy(targets(button)),
    undo: () => inTurn(() => undos.pop()?.()),
    finish: (button) => openFinisher(targets(button)).catch(showError),
    reuse: () => toForm('reuse'),
    extend: () => toForm('extend'),
    lastFrame: () => toForm('last-frame'),
};

/** What a key does where the focus is, or undefined. */
function actionOfKey(event) {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const isElsewhere = event.target.closest('select, textarea, input:not([type=checkbox]), dialog:not(.rwg-viewer)');
    if (isElsewhere || finisher.open || event.altKey) return;
    if (event.ctrlKey || event.metaKey) return {z: actions.undo, a: viewer.open ? undefined : actions.selectAll}[key];
    const anywhere = {z: actions.undo};
    const onVideos = {k: actions.keep, x: actions.reject, Delete: actions.delete, Backspace: actions.delete};
    const steps = {ArrowLeft: actions.previous, ArrowRight: actions.next};
    if (viewer.open) {
        const pause = () => (screen.paused ? screen.play() : screen.pause());
        const inViewer = {Escape: closeViewer, ' ': event.target === viewer ? pause : undefined};
        return {...anywhere, ...onVideos, ...steps, ...inViewer}[key];
    }
    const inTab = {...anywhere, '/': () => filters.elements.search.focus(), Escape: actions.selectNone};
    if (!idOf(event.target)) return {...inTab, ...(selected.size ? onVideos : {})}[key];
    const columns = getComputedStyle(grid).gridTemplateColumns.split(' ').length;
    const inGrid = {
        ArrowUp: () => step(-columns),
        ArrowDown: () => step(columns),
        PageUp: actions.newer,
        PageDown: actions.older,
        Home: () => step(-listed.length),
        End: () => step(listed.length),
        ' ': event.target.matches('.rwg-picture') ? () => select(current, false) : undefined,
    };
    return {...inTab, ...onVideos, ...steps, ...inGrid}[key];
}

document.addEventListener('keydown', (event) => {
    const action = isInView() && actionOfKey(event);
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    lastTouched = Date.now();
    if (!event.repeat || event.key.startsWith('Arrow')) action();  // a key that is held must not delete a whole night
}, true);
onActions((name) => actions[name], ['previous', 'next', 'newer', 'older']);
connectDialogs();
connectGrid();
