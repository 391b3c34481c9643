// Tests the latest weights on the held-out digits, and shows the first few.

import { loadModel, loadTensors } from "./files.js";
import { rows } from "./training.js";

const SHOWN = 12;

export class HeldOut {
  static async load() {
    return new HeldOut(...(await Promise.all([loadModel("predict.onnx"), loadTensors("held-out.safetensors")])));
  }

  constructor(session, data) {
    Object.assign(this, { session, data });
  }

  /** Each image with its label and the model's guess. One at a time, so that each picks its own branch. */
  async predict(state) {
    const weights = Object.fromEntries(this.session.inputNames.map((name) => [name, state[name]]));
    const digits = [];
    for (const [index, label] of this.data.label.data.entries()) {
      const x = rows(this.data.x, index, 1);
      const scores = (await this.session.run({ ...weights, x })).logits.data;
      digits.push({ image: x, label: Number(label), guess: scores.indexOf(Math.max(...scores)) });
    }
    return digits;
  }
}

function figure({ image, label, guess }) {
  const [height, width] = image.dims.slice(-2);
  const canvas = Object.assign(document.createElement("canvas"), { width, height, role: "img" });
  canvas.ariaLabel = `A handwritten ${label}`;
  const ink = Uint8ClampedArray.from([...image.data].flatMap((pixel) => [0, 0, 0, 255 * pixel]));
  canvas.getContext("2d").putImageData(new ImageData(ink, width), 0, 0);
  const caption = document.createElement("figcaption");
  caption.textContent = guess === label ? guess : `${guess}, not ${label}`;
  const result = Object.assign(document.createElement("figure"), { className: guess === label ? "" : "wrong" });
  result.append(canvas, caption);
  return result;
}

export const show = (list, digits) => list.replaceChildren(...digits.slice(0, SHOWN).map(figure));
