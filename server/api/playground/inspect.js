// The attention heat map and the logit lens.

import { $, call, element, models, percent, reporting, visible } from "./common.js";

const MARGIN = 84; // for the labels
let found = null;
let cursor = [0, 0];
let asking = null;
const cellSize = () => Math.max(12, Math.min(26, Math.floor(420 / found.tokens.length)));

function draw() {
  const { tokens, attention } = found;
  const [canvas, cell, scale] = [$("map"), cellSize(), tokens.length > 100 ? 1 : devicePixelRatio];
  const side = MARGIN + cell * tokens.length + 1;
  canvas.width = canvas.height = side * scale;
  canvas.style.width = `${side}px`;
  const pen = canvas.getContext("2d");
  const colour = (name) => getComputedStyle(canvas).getPropertyValue(name);
  pen.scale(scale, scale);
  Object.assign(pen, { font: `${Math.min(cell - 1, 13)}px monospace`, textBaseline: "middle", fillStyle: colour("--ink") });
  tokens.forEach((token, at) => {
    const [label, middle] = [visible(token), MARGIN + (at + 0.5) * cell];
    pen.textAlign = "right";
    pen.fillText(label, MARGIN - 6, middle, MARGIN - 8);
    pen.save();
    pen.rotate(-Math.PI / 2);
    pen.textAlign = "left";
    pen.fillText(label, 6 - MARGIN, middle, MARGIN - 8);
    pen.restore();
  });
  pen.fillStyle = colour("--accent");
  attention.forEach((weights, row) => {
    for (let column = 0; column <= row; column++) {
      pen.globalAlpha = 0.05 + 0.95 * weights[column];
      pen.fillRect(MARGIN + column * cell, MARGIN + row * cell, cell - 1, cell - 1);
    }
  });
  Object.assign(pen, { globalAlpha: 1, strokeStyle: colour("--ink"), lineWidth: 2 });
  const [row, column] = cursor;
  pen.strokeRect(MARGIN + column * cell, MARGIN + row * cell, cell - 1, cell - 1);
  $("cell").textContent = `“${tokens[row]}” looks at “${tokens[column]}”: ${percent(attention[row][column])}`;
}

function moveTo(row, column) {
  row = Math.max(0, Math.min(row, found.tokens.length - 1));
  column = Math.max(0, Math.min(column, row));
  if (row === cursor[0] && column === cursor[1]) return;
  cursor = [row, column];
  draw();
}

async function look() {
  asking?.abort();
  asking = new AbortController();
  $("cell").textContent = "Computing…";
  const [layer, head] = [$("layer").valueAsNumber, $("head").valueAsNumber];
  const body = { model: $("model").value, prompt: $("text").value, layer, head };
  found = await (await call("v1/inspect", body, asking.signal)).json();
  const rows = found.lens.map(({ layer, token, probability }) => {
    const bar = Object.assign(element("progress", ""), { value: probability });
    return element("tr", "", ...[layer, visible(token), bar, percent(probability)].map((each) => element("td", "", each)));
  });
  $("lens").replaceChildren(...rows);
  $("findings").hidden = false;
  const last = found.attention.at(-1);
  cursor = [last.length - 1, last.indexOf(Math.max(...last))];
  draw();
}

$("look").addEventListener("submit", async (event) => {
  event.preventDefault();
  await reporting(look);
  if ($("error").textContent) $("cell").textContent = "";
});
$("model").addEventListener("change", () => {
  const model = models[$("model").selectedIndex];
  if (model) [$("layer").max, $("head").max] = [model.num_layers - 1, model.num_heads - 1];
});
$("map").addEventListener("pointermove", ({ offsetX, offsetY }) => {
  moveTo(...[offsetY, offsetX].map((offset) => Math.floor((offset - MARGIN) / cellSize())));
});
$("map").addEventListener("keydown", (event) => {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step) return;
  event.preventDefault();
  moveTo(cursor[0] + step[0], cursor[1] + step[1]);
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => found && draw());
