// A page that learns what one person calls colours.
//
//   npm install
//   python make_models.py
//   python -m http.server --bind 127.0.0.1

import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

const LET_PASS = -1;
const find = (selector) => document.querySelector(selector);
const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

addEventListener("unhandledrejection", ({ reason }) => (find("#note").textContent = reason));
addEventListener("error", ({ message }) => (find("#note").textContent = `${message} Has make_models.py been run?`));

const about = await (await fetch("step.json")).json();
const shipped = await ort.InferenceSession.create("shipped.onnx");
const learner = await ort.InferenceSession.create("step.onnx");

// IndexedDB keeps a Float32Array as it is. The key is the file's stamp, so that a new file whose
// state means something else starts afresh, and so do the names that were added.
const opening = indexedDB.open("jaxcl-colours");
opening.onupgradeneeded = () => opening.result.createObjectStore("people");
const database = await settled(opening);
const people = () => database.transaction("people", "readwrite").objectStore("people");
const newcomer = () => ({ state: new Float32Array(about.state_length), names: about.classes, taught: 0 });
const load = async () => (await settled(people().get(about.state_stamp))) ?? newcomer();

// Names the colour that is shown and, if there is a `y`, then learns it.
async function step(state, y) {
  const rgb = find("#colour").value.match(/\w\w/g).map((digits) => parseInt(digits, 16));
  const X = new ort.Tensor("float32", rgb, [1, 3]);
  return learner.run({
    X,
    shipped: (await shipped.run({ X })).probabilities,
    y: new ort.Tensor("int64", [BigInt(y ?? LET_PASS)]),
    learn: new ort.Tensor("bool", [y !== undefined]),
    state: new ort.Tensor("float32", state),
  });
}

// Learns the colour as this name. Without one, the answer was let pass.
async function learn(name) {
  const person = await load();
  const names = name === undefined ? person.names : [...new Set([...person.names, name])];
  if (names.length > about.classes.length + about.spare_classes.length) {
    return `There is room for only ${about.spare_classes.length} names of your own.`;
  }
  const { next_state } = await step(person.state, name === undefined ? LET_PASS : names.indexOf(name));
  await settled(people().put({ state: next_state.data, names, taught: person.taught + 1 }, about.state_stamp));
}

async function show(note) {
  const { state, names, taught } = await load();
  const shares = (await step(state)).probabilities.data;
  const buttons = names.map((name, at) => {
    const button = document.createElement("button");
    button.textContent = name; // A person typed it, so it must never be read as HTML.
    button.style.setProperty("--share", `${100 * shares[at]}%`);
    button.onclick = () => act(() => learn(name));
    return button;
  });
  find("#names").replaceChildren(...buttons);
  find("#answer").textContent = names[shares.indexOf(Math.max(...shares))];
  find("#note").textContent = note ?? `Colours learned: ${taught}`;
}

// One action at a time, so that each starts from the state that the last one left.
async function act(action) {
  const focused = document.activeElement;
  find("fieldset").disabled = true;
  try {
    await show(await action?.());
  } finally {
    find("fieldset").disabled = false;
    focused.focus();
  }
}

find("#colour").onchange = () => act();
find("#forget").onclick = () => act(() => settled(people().clear()));
find("#pass").onclick = () =>
  act(async () => {
    await learn();
    find("#colour").value = `#${Math.floor(Math.random() * 2 ** 24).toString(16).padStart(6, "0")}`;
  });
find("form").onsubmit = (event) => {
  event.preventDefault();
  const name = find("#name").value.trim();
  event.target.reset();
  if (name) act(() => learn(name));
};
await act();
