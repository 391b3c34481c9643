// Trains any model from its step_model() and state(). Nothing here knows the digits.

import { loadModel, loadTensors } from "./files.js";
import { Tensor } from "./ort.wasm.bundle.min.mjs";

export function rows({ type, data, dims: [count, ...rest] }, start, size) {
  const end = Math.min(start + size, count);
  const width = data.length / count;
  return new Tensor(type, data.subarray(start * width, end * width), [end - start, ...rest]);
}

export class Training {
  static async load() {
    const files = [loadModel("step.onnx"), loadTensors("state.safetensors"), loadTensors("data.safetensors")];
    return new Training(...(await Promise.all(files)));
  }

  constructor(session, state, data) {
    Object.assign(this, { session, state, data });
  }

  /** One pass over the data, in its order. */
  *batches(size) {
    const columns = Object.entries(this.data);
    for (let start = 0; start < columns[0][1].dims[0]; start += size) {
      yield Object.fromEntries(columns.map(([name, tensor]) => [name, rows(tensor, start, size)]));
    }
  }

  /** One update. Gives the step's outputs: `loss`, `metric.*` and `next.*`. */
  async step(batch) {
    const outputs = await this.session.run({ ...batch, ...this.state });
    const [loss] = outputs.loss.data;
    if (!Number.isFinite(loss)) throw new Error(`The loss is ${loss}, so this step was not applied.`);
    for (const name of Object.keys(this.state)) this.state[name] = outputs[`next.${name}`];
    return outputs;
  }
}
