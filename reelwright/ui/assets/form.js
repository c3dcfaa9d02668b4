// The form on the Generate tab. It stores the state, sends what the user does to `form/act`, and shows the answer.
// An action stays in `pending` until it is answered, so nothing that is typed is lost to a reload or to the network.

const STORED = 'reelwright-form';
const TYPING_PAUSE = 250;
const RETRY_PAUSE = 2000;
const REFRESH_PAUSE = 30000;
// These act on more than the form. They are sent once, and never later by themselves.
const COMMANDS = ['generate', 'queue-batch', 'save-job', 'save-preset', 'delete-preset', 'accept-licence'];
const QUEUEING = ['generate', 'queue-batch'];
const REPEATABLE = ['add-shot', 'add-lora'];

const form = part('form');
const newTicket = () => crypto.getRandomValues(new Uint32Array(4)).join('-');
const withoutCommands = (actions) => actions.filter((action) => !COMMANDS.includes(action.do));
let {state = null, actions: pending = []} = restored();
let sent = 0;  // how many of `pending` are on their way
let ticket = newTicket();
let timer;

/** What this browser tab stored, or else what any tab stored last. */
function restored() {
    try {
        return JSON.parse(sessionStorage.getItem(STORED) ?? localStorage.getItem(STORED)) ?? {};
    } catch {
        return {};
    }
}

const session = () => ({state, actions: withoutCommands(pending)});

function store() {
    const text = JSON.stringify(session());
    document.dispatchEvent(new CustomEvent('rw-form-session', {detail: text}));
    try {
        sessionStorage.setItem(STORED, text);
        localStorage.setItem(STORED, text);
    } catch {
        // With storage blocked or full, the form lasts until the next reload.
    }
}

/** Records an action, and sends it after `pause` ms. Further typing in one control replaces what was not sent yet. */
function act(action, pause = 0) {
    if (COMMANDS.includes(action.do) && pending.some((other) => other.do === action.do)) return;
    if (pending.length > sent && action.control && pending.at(-1).control === action.control) pending.pop();
    pending.push(QUEUEING.includes(action.do) ? {...action, value: ticket} : action);
    store();
    sendAfter(pause);
}

function sendAfter(pause) {
    form.setAttribute('aria-busy', 'true');
    clearTimeout(timer);
    timer = setTimeout(() => inTurn(send), pause);
}

async function send() {
    const actions = [...pending];
    const focused = document.activeElement;
    sent = actions.length;
    try {
        const answer = await call('form/act', {state, actions});
        pending.splice(0, sent);
        state = answer.state;
        if (actions.some((action) => QUEUEING.includes(action.do))) ticket = newTicket();
        show(answer, focused, actions);
        showTrouble('');
    } catch (error) {
        failed(error);
    }
    sent = 0;
    store();
    form.setAttribute('aria-busy', String(pending.length > 0));
}

function show(answer, focusedBefore, actions) {
    const focused = document.activeElement;
    const template = document.createElement('template');
    template.innerHTML = answer.html;
    if (!actions.length && form.querySelector('#said')) {  // a refresh leaves the last outcome in view
        template.content.querySelector('#said').replaceWith(form.querySelector('#said').cloneNode(true));
    }
    morph(form, template.content, (control) => pending.some((action) => action.control === control.id));
    if (answer.focus && focused === focusedBefore) document.getElementById(answer.focus)?.focus();
    else if (focused.id && document.activeElement !== focused) document.getElementById(focused.id)?.focus();
    if (state.report.length && actions.some((action) => action.nonce)) form.scrollIntoView({block: 'start'});
    const isQueued = actions.some((action) => QUEUEING.includes(action.do)) && form.querySelector('.rwf-said');
    if (isQueued) showResult();
}

/** On a phone, this moves the result from below the form to above it. */
function showResult() {
    const result = document.getElementById('result');
    result.dataset.wanted = '';
    result.scrollIntoView({block: 'nearest'});
}

function failed(error) {
    const hadCommand = pending.some((action) => COMMANDS.includes(action.do));
    const isOffline = error.message === OFFLINE;
    pending = isOffline ? withoutCommands(pending) : pending.filter((action) => action.control);
    const said = form.querySelector('#said');
    if (hadCommand && said) said.replaceChildren(fromHtml('<p class="rw-error">That had no answer. Try it again.</p>'));
    showTrouble(`${error.message} The form is kept.`, !isOffline);
    if (isOffline) sendAfter(RETRY_PAUSE);
}

function showTrouble(text, offersReset = false) {
    part('trouble').hidden = !text;
    part('trouble').querySelector('p').textContent = text;
    part('trouble').querySelector('button').hidden = !offersReset;
}

/** Uploads files for an input. What the user does meanwhile waits its turn, so no job is queued without them. */
function uploadTo(box, files) {
    const {key, part: owner} = box.dataset;
    const chosen = box.querySelector('[multiple]') ? [...files] : [...files].slice(0, 1);
    box.querySelector('.rwf-files').textContent = 'Uploading…';
    form.setAttribute('aria-busy', 'true');
    inTurn(async () => {
        try {
            for (const [index, file] of chosen.entries()) {
                const {path} = await upload(file);
                const action = {do: index ? 'upload-more' : 'upload', key, part: owner, value: path};
                const command = pending.findIndex((other) => COMMANDS.includes(other.do));
                pending.splice(command < 0 ? pending.length : command, 0, action);
            }
            await send();
        } catch {
            pending = withoutCommands(pending);
            await send();
            showTrouble('The file could not be uploaded. It may be over 2 GB, or the connection was lost.');
        }
    });
}

async function preview() {
    await inTurn(send);
    const place = form.querySelector('.rwf-preview');
    if (!place || place.ariaBusy === 'true') return;
    place.ariaBusy = 'true';
    place.textContent = 'Preparing it on the CPU. The first time, that may need a download…';
    try {
        place.innerHTML = await call('form/preview', session());
    } catch (error) {
        place.textContent = error.message;
    }
    place.ariaBusy = 'false';
    place.scrollIntoView({block: 'nearest'});
}

// What the script does by itself. Any other `data-do` is an action for the server.
const local = {
    'pick': ({value}) => openPicker(value, inTurn(() => call(`form/offers/${value}`, session()))),
    'close-picker': () => picker.close(),
    'choose-file': (_, button) => button.nextElementSibling.click(),
    'preview': preview,
    'start-afresh': () => { state = null; pending = []; sendAfter(0); },
};

const actionOf = ({dataset}) => ({do: dataset.do, key: dataset.key, part: dataset.part, row: dataset.row});

element.addEventListener('click', (event) => {
    const button = event.target.closest('button[data-do]');
    if (!button || button.ariaDisabled === 'true') return;
    const {do: name, value, from, confirm: question} = button.dataset;
    // By the second click of a double click, another button may lie under the pointer.
    if (event.detail > 1 && !REPEATABLE.includes(name)) return;
    if (local[name]) return local[name](button.dataset, button);
    if (question && !confirm(question)) return;
    picker.close();
    act({...actionOf(button), value: from ? document.getElementById(from).value : value});
});

form.addEventListener('input', ({target: control}) => {
    if (!control.dataset.do) return;
    const isBox = control.type === 'checkbox';
    const value = isBox ? (control.checked ? 'on' : control.dataset.unticked) : control.value;
    const isTyped = !isBox && control.nodeName !== 'SELECT';
    act({...actionOf(control), value, control: control.id}, isTyped ? TYPING_PAUSE : 0);
});

form.addEventListener('change', ({target}) => {
    if (target.type !== 'file') return;
    if (target.files.length) uploadTo(target.closest('.rw-input'), target.files);
    target.value = '';
});

form.addEventListener('keydown', (event) => {
    if (event.key !== 'Enter' || event.isComposing) return;
    const button = event.ctrlKey || event.metaKey ? 'generate' : event.target.dataset.enter;
    if (button || (event.repeat && event.target.nodeName === 'BUTTON')) event.preventDefault();
    if (button && !event.repeat) document.getElementById(button).click();
});

form.addEventListener('dragover', (event) => { if (event.target.closest('.rw-input')) event.preventDefault(); });
form.addEventListener('drop', (event) => {
    const box = event.target.closest('.rw-input');
    if (!box || !event.dataTransfer.files.length) return;
    event.preventDefault();
    event.stopPropagation();
    uploadTo(box, event.dataTransfer.files);
});

document.addEventListener('rw-form-action', ({detail}) => { if (detail) act(JSON.parse(detail)); });
document.addEventListener('rw-form-wanted', store);
store();
keepRefreshing(() => inTurn(send), () => REFRESH_PAUSE);
