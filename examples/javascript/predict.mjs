// Runs an exported model, and prints each row's label and probabilities as a line of JSON.
//
//   npm install
//   node predict.mjs penguins.onnx '{"X": [[39.1, 18.7, null, 3750]], "categories": [["Dream", "MALE"]]}'
//
// A gap is null. For a browser, and for a file that learns, see page.mjs.

import { readFile } from "node:fs/promises";
import * as ort from "onnxruntime-web";

function tensor(type, rows) {
  const cells = rows.flat();
  const shape = [rows.length, rows[0].length];
  return type === "string"
    ? new ort.Tensor("string", cells.map((cell) => String(cell ?? "")), shape)
    : new ort.Tensor(type, cells.map((cell) => cell ?? NaN), shape);
}

// Integers come as BigInt, which JSON lacks, and booleans as bytes.
function plain(label, type) {
  return type === "int64" ? Number(label) : type === "bool" ? Boolean(label) : label;
}

const [path, json] = process.argv.slice(2);
const given = JSON.parse(json);
const session = await ort.InferenceSession.create(await readFile(path));
const inputs = Object.fromEntries(session.inputMetadata.map(({ name, type }) => [name, tensor(type, given[name])]));
const { label, probabilities } = await session.run(inputs);

const [rows, classes] = probabilities.dims;
for (let row = 0; row < rows; row++) {
  const own = probabilities.data.slice(row * classes, (row + 1) * classes);
  console.log(JSON.stringify({ label: plain(label.data[row], label.type), probabilities: [...own] }));
}
