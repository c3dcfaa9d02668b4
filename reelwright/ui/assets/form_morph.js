// Updates the form in place from new HTML, so that the focus, the caret and open groups stay as they are.

/** Makes the children of `old` like those of `fresh`. A control for which `isTypedIn` holds keeps its value. */
function morph(old, fresh, isTypedIn) {
    const unused = [...old.childNodes];
    const children = [...fresh.childNodes].map((node) => {
        const index = unused.findIndex((each) => each.nodeName === node.nodeName && each.id === node.id);
        return index < 0 ? node : updated(unused.splice(index, 1)[0], node, isTypedIn);
    });
    for (const node of unused) node.remove();
    children.forEach((node, index) => {
        if (old.childNodes[index] !== node) old.insertBefore(node, old.childNodes[index] ?? null);
    });
}

function updated(old, fresh, isTypedIn) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
        if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
        return old;
    }
    if (old.hasAttribute('data-kept')) return old;
    const {value, checked} = fresh;
    const isControl = old.matches('input:not([type=file]), textarea, select');
    const isOwn = isControl && (isTypedIn(old) || !old.dataset.do);
    const wanted = isOwn ? {value: old.value, checked: old.checked} : {value, checked};
    for (const name of old.getAttributeNames()) {
        if (name !== 'open' && !fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const {name, value} of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    morph(old, fresh, isTypedIn);
    if (!isControl) return old;
    if (old.type === 'checkbox') old.checked = wanted.checked;
    else if (old.value !== wanted.value) old.value = wanted.value;
    if (old.selectedIndex < 0) old.selectedIndex = 0;
    return old;
}
