// What the Gallery and Queue tabs share: calling the page's own routes, polling, and updating lists in place.
// It is put in front of each tab's script, so `element` is that tab's root.

const part = (name) => element.querySelector(`[data-part="${name}"]`);
const isInView = () => !document.hidden && element.offsetParent !== null;
const OFFLINE = 'Reelwright does not answer. Check that it runs, and the connection.';

/** Calls a route, with POST if there is a body. Throws an Error whose message is for the user. */
async function call(route, body) {
    const post = {method: 'POST', headers: {'Content-Type': 'application/json'}, body: JSON.stringify(body)};
    const response = await fetch(route, body ? post : {}).catch(() => { throw new Error(OFFLINE); });
    const answer = await response.json().catch(() => null);
    if (response.ok) return answer;
    throw new Error(typeof answer?.detail === 'string' ? answer.detail : `That failed (status ${response.status}).`);
}

let lastTurn = Promise.resolve();

/** Runs `work` after all that was given before, so that answers arrive in the order of the user's actions. */
function inTurn(work) {
    const turn = lastTurn.then(work);
    lastTurn = turn.catch(() => {});
    return turn;
}

/** Calls `refresh` when the tab comes into view, and then every `pause()` ms for as long as it is in view. */
function keepRefreshing(refresh, pause) {
    let timer;
    const run = async () => {
        clearTimeout(timer);
        if (!isInView()) return;
        await refresh();
        clearTimeout(timer);
        timer = setTimeout(run, pause());
    };
    new ResizeObserver(run).observe(part('sentinel'));
    document.addEventListener('visibilitychange', run);
}

function fromHtml(html) {
    const template = document.createElement('template');
    template.innerHTML = html;
    return template.content.firstElementChild;
}

/** Makes `nodes` the children of `list`. Those that stay are not rebuilt, and the focus stays on its element. */
function arrange(list, nodes) {
    const focused = document.activeElement;
    for (const child of [...list.children]) if (!nodes.includes(child)) child.remove();
    nodes.forEach((node, index) => {
        if (list.children[index] !== node) list.insertBefore(node, list.children[index] ?? null);
    });
    if (list.contains(focused) && document.activeElement !== focused) focused.focus({preventScroll: true});
}

/** Stops a player and lets go of its file, which Windows could not move otherwise. */
function unload(video) {
    video.pause();
    video.removeAttribute('src');
    video.load();
}

/** Calls `actions[name]` for a click on a button with that `data-action`. */
function onActions(actions, repeatable = []) {
    element.addEventListener('click', (event) => {
        const button = event.target.closest('button[data-action]');
        const name = button?.dataset.action;
        // By the second click of a double click, another row or video may lie under the pointer.
        if (button && (event.detail <= 1 || repeatable.includes(name))) actions(name)?.(button, event);
    });
}
