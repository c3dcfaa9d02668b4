// The Queue tab. A row is kept for as long as its job is listed, so the focus follows the job when it moves.

const POLL_MS = 1000;
const rows = new Map();  // by job id
let shown = new Map();  // each row's HTML. A row whose HTML is the same is left alone, so it stays unfolded
const player = part('player');
let digest = '';
let refusal = '';  // of the last action

/** Replaces those children of `node` that differ from those of `next`, and keeps the focus on the same button. */
function update(node, next) {
    const action = node.contains(document.activeElement) && document.activeElement.dataset.action;
    [...next.children].forEach((child, index) => {
        if (!node.children[index].isEqualNode(child)) node.children[index].replaceWith(child);
    });
    if (action) (node.querySelector(`[data-action="${action}"]`) ?? node).focus({preventScroll: true});
}

function showRows(listed) {
    const hadFocus = part('rows').contains(document.activeElement);
    const before = shown;
    shown = new Map(listed);
    for (const id of rows.keys()) if (!shown.has(id)) rows.delete(id);
    for (const [id, html] of shown) {
        if (!rows.has(id)) rows.set(id, Object.assign(fromHtml(html), {tabIndex: -1}));
        else if (html !== before.get(id)) update(rows.get(id), fromHtml(html));
    }
    arrange(part('rows'), listed.map(([id]) => rows.get(id)));
    if (hadFocus && !part('rows').contains(document.activeElement)) part('rows').focus({preventScroll: true});
}

function showBar(html) {
    const bar = part('bar');
    const action = bar.contains(document.activeElement) && document.activeElement.dataset.action;
    if (bar.firstElementChild?.isEqualNode(fromHtml(html))) return;
    bar.innerHTML = html;
    if (action) (bar.querySelector(`[data-action="${action}"]`) ?? bar.querySelector('button:last-child')).focus();
}

const refresh = () => inTurn(async () => {
    try {
        const view = await call(`queue/view?known=${digest}`);
        part('problem').textContent = refusal;
        if (!view) return;
        digest = view.digest;
        showBar(view.bar);
        showRows(view.rows);
        part('footer').innerHTML = view.footer;
    } catch (error) {
        part('problem').textContent = error.message;
    }
});

function act(button) {
    const {action, id} = button.dataset;
    refusal = '';
    inTurn(() => call('queue/act', {action, id})).catch((error) => { refusal = error.message; });
    refresh();
}

function play(button) {
    part('playing').textContent = button.closest('.rw-job').querySelector('.rw-prompt').textContent;
    const video = player.querySelector('video');
    video.src = `queue/video/${button.dataset.id}`;
    player.showModal();
    video.play().catch(() => {});
}

const edit = (button) => trigger('click', {id: button.dataset.id});

onActions((name) => ({play, edit})[name] ?? act);
player.addEventListener('close', () => unload(player.querySelector('video')));
player.addEventListener('click', (event) => { if (event.target === player) player.close(); });
keepRefreshing(refresh, () => POLL_MS);
