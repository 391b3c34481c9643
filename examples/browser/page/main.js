import { draw } from "./chart.js";
import { HeldOut, show } from "./digits.js";
import { encode } from "./safetensors.js";
import { Training } from "./training.js";

const EPOCHS = 5;
const BATCH_SIZE = 50;
const SAVED = "trained.safetensors";
const IDS = ["train", "save", "status", "chart", "accuracy", "digits"];
const [train, save, status, chart, accuracy, digits] = IDS.map((id) => document.getElementById(id));
const steps = [];
let training, heldOut, batches, planned;
let [running, stopping] = [false, false];

// A step never yields to the page, which would otherwise be painted only at the end.
const nextFrame = () => new Promise(requestAnimationFrame);

async function load() {
  [training, heldOut] = await Promise.all([Training.load(), HeldOut.load()]);
  batches = [...training.batches(BATCH_SIZE)];
  planned = EPOCHS * batches.length;
  new ResizeObserver(() => draw(chart, steps, planned)).observe(chart);
  await test();
  status.textContent = "Ready.";
  train.disabled = false;
}

async function test() {
  const found = await heldOut.predict(training.state);
  const percent = ((100 * found.filter(({ guess, label }) => guess === label).length) / found.length).toFixed(1);
  accuracy.textContent = `After step ${steps.length}: ${percent}% right, of ${found.length} images that it never trains on.`;
  show(digits, found);
}

async function step() {
  const outputs = await training.step(batches[steps.length % batches.length]);
  const [loss, bright] = ["loss", "metric.bright"].map((name) => outputs[name].data[0]);
  steps.push({ loss, branch: bright ? "bright" : "dark" });
  draw(chart, steps, planned);
  status.textContent = `Step ${steps.length} of ${planned}: loss ${loss.toPrecision(3)}.`;
  save.disabled = false;
}

// One button starts and stops a run. It is never disabled, which would take the focus from it.
async function fit() {
  if (steps.length === planned) planned += EPOCHS * batches.length;
  [running, stopping, train.textContent] = [true, false, "Stop"];
  try {
    while (steps.length < planned && !stopping) {
      await step();
      if (steps.length % batches.length === 0) await test();
      await nextFrame();
    }
    if (steps.length % batches.length) await test();
    status.textContent = `${steps.length < planned ? "Stopped" : "Finished"} after step ${steps.length} of ${planned}.`;
  } finally {
    running = false;
    train.textContent = steps.length < planned ? "Continue" : `Train for ${EPOCHS} more epochs`;
  }
}

function saveState() {
  const href = URL.createObjectURL(encode(training.state));
  Object.assign(document.createElement("a"), { href, download: SAVED }).click();
  URL.revokeObjectURL(href);
  document.getElementById("saved").textContent = `Saved ${SAVED}: the weights and AdamW's state after step ${steps.length}.`;
}

async function reporting(work) {
  try {
    await work();
  } catch (error) {
    status.textContent = `Stopped. ${error.message ?? error}`;
    reportError(error);
  }
}

train.onclick = () => (running ? (stopping = true) : reporting(fit));
save.onclick = () => reporting(saveState);
await reporting(load);
