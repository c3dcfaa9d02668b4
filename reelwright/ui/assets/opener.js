// The header's "Open a file" button. It also takes a file that is dropped anywhere but on one of the form's inputs.

const input = element.querySelector('input');
const send = async (file) => { if (file) trigger('upload', {path: (await upload(file)).path}); };
const isOurs = (event) => event.dataTransfer.types.includes('Files') && !event.target.closest('.rw-input');

element.querySelector('button').addEventListener('click', () => input.click());
input.addEventListener('change', async () => { await send(input.files[0]); input.value = ''; });
document.addEventListener('dragover', (event) => { if (isOurs(event)) event.preventDefault(); });
document.addEventListener('drop', (event) => {
    if (isOurs(event)) { event.preventDefault(); send(event.dataTransfer.files[0]); }
});
