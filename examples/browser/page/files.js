// Downloads models and tensors. Every error names its file.

import { InferenceSession, env } from "./ort.wasm.bundle.min.mjs";
import { decode } from "./safetensors.js";

async function load(name, parse) {
  try {
    const response = await fetch(name, { cache: "no-cache" });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    return await parse(await response.arrayBuffer());
  } catch (cause) {
    throw new Error(`${name} cannot be loaded (${cause.message ?? cause}). Reload, or build the site again.`, { cause });
  }
}

let runtime;

export async function loadModel(name) {
  runtime ??= load("ort-wasm-simd-threaded.wasm", (bytes) => (env.wasm.wasmBinary = bytes));
  await runtime;
  return load(name, (bytes) => InferenceSession.create(bytes));
}

export const loadTensors = (name) => load(name, decode);
