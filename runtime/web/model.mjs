// Runs a qcompile build in a browser or in Node. model.d.mts documents it.

const PAGE_BYTES = 65536;
const TASKS = ["classification", "segmentation", "detection"]; // in the order of qc_fit
const MOST_BOXES = 1000;
const BOX_FIELDS = 6;

export async function load(source = new URL("model.wasm", import.meta.url), trace = undefined) {
  let memory;
  const host = { trace: (start, count) => trace(new Uint8Array(memory.buffer, start >>> 0, count)) };
  const { instance } = await WebAssembly.instantiate(await read(source), { host });
  memory = instance.exports.memory;
  return new Model(instance.exports, trace !== undefined);
}

async function read(source) {
  if (source instanceof ArrayBuffer || ArrayBuffer.isView(source)) return source;
  if (globalThis.process?.versions?.node && !/^https?:/.test(source)) {
    return (await import(/* webpackIgnore: true */ "node:fs/promises")).readFile(source);
  }
  const response = await fetch(source);
  if (!response.ok) throw new Error(`cannot fetch ${source}: ${response.status}`);
  return response.arrayBuffer();
}

const sizeOf = (shape) => shape.reduce((a, b) => a * b, 1);

class Model {
  #c;
  #model;
  #instance;
  #free; // where the next allocation starts
  #kept; // where those of one call start

  constructor(c, isTraced) {
    this.#c = c;
    this.#model = c.get_model();
    this.#free = c.__heap_base.value;
    const bytes = c.qc_memory_bytes(this.#model, 1);
    const [memory, result] = [this.#allocate(bytes), this.#allocate(4)];
    this.#check(c.qc_create_in(this.#model, 1, memory, bytes, result));
    [this.#instance] = this.#view(Uint32Array, result, 1);
    this.#kept = this.#free;
    if (isTraced) c.start_tracing(this.#instance);

    this.task = TASKS[c.get_fit()];
    this.inputShapes = this.#list(c.qc_input, (tensor) => this.#shape(tensor));
    this.outputShapes = this.#list(c.qc_output, (tensor) => this.#shape(tensor));
    this.classes = this.#list(c.qc_class_name, (name) => this.#text(name));
  }

  run(...inputs) {
    const batch = inputs[0]?.length / sizeOf(this.inputShapes[0]);
    const fits = (shape, i) => inputs[i] instanceof Float32Array && inputs[i].length === batch * sizeOf(shape);
    if (!Number.isInteger(batch) || inputs.length !== this.inputShapes.length || !this.inputShapes.every(fits)) {
      const shapes = this.inputShapes.map((shape) => ["N", ...shape].join(" x ")).join(" and ");
      throw new TypeError(`expected a Float32Array for each input, of ${shapes}`);
    }
    this.#free = this.#kept;
    return this.#infer(this.#c.qc_run, this.#putAll(inputs), batch);
  }

  runPhoto({ data, width, height }) {
    if (!this.#c.takes_pixels()) {
      throw new Error("this build does not know how to prepare a photo; build it again with --mean and --std");
    }
    if (data?.BYTES_PER_ELEMENT !== 1 || data.length !== 4 * width * height) {
      throw new TypeError("expected ImageData, or an object like it: width, height and RGBA bytes in data");
    }
    this.#free = this.#kept;
    const source = this.#put(this.inputShapes[0][0] < 3 ? toGrey(data) : data);
    const photo = this.#put(Uint32Array.of(source, width, height, 4, 4 * width));
    const [pixels, placement] = [this.#allocate(sizeOf(this.inputShapes[0])), this.#allocate(16)];
    this.#check(this.#c.qc_fit_photo(this.#model, photo, pixels, placement));
    const [left, top, xStep, yStep] = this.#view(Float32Array, placement, 4);
    return { outputs: this.#infer(this.#c.qc_run_pixels, pixels, 1), placement: { left, top, xStep, yStep } };
  }

  findBoxes({ outputs, placement: { left, top, xStep, yStep } }, minScore = 0.5, mostOverlap = 0.5) {
    this.#free = this.#kept;
    const tensors = this.#putAll(outputs);
    const [boxes, count] = [this.#allocate(4 * BOX_FIELDS * MOST_BOXES), this.#put(Uint32Array.of(MOST_BOXES))];
    this.#check(this.#c.qc_find_boxes(this.#model, tensors, minScore, mostOverlap, boxes, count));
    return Array.from({ length: this.#view(Uint32Array, count, 1)[0] }, (_, i) => {
      const start = boxes + 4 * BOX_FIELDS * i;
      const [x0, y0, x1, y1, score] = this.#view(Float32Array, start, BOX_FIELDS);
      const label = this.#view(Int32Array, start, BOX_FIELDS).at(-1);
      return { left: left + x0 * xStep, top: top + y0 * yStep, right: left + x1 * xStep, bottom: top + y1 * yStep, score, label };
    });
  }

  #infer(run, inputs, batch) {
    const lengths = this.outputShapes.map((shape) => batch * sizeOf(shape));
    const starts = lengths.map((length) => this.#allocate(4 * length));
    this.#check(run(this.#instance, inputs, this.#put(Uint32Array.from(starts)), batch));
    return starts.map((start, i) => this.#view(Float32Array, start, lengths[i]).slice());
  }

  // Growing the memory detaches every view of it, so none is kept.
  #allocate(bytes) {
    const { memory } = this.#c;
    const start = Math.ceil(this.#free / 64) * 64;
    this.#free = start + bytes;
    const missing = this.#free - memory.buffer.byteLength;
    if (missing > 0) memory.grow(Math.ceil(missing / PAGE_BYTES));
    return start;
  }

  #view(kind, start, length) {
    return new kind(this.#c.memory.buffer, start >>> 0, length);
  }

  #put(array) {
    const start = this.#allocate(array.byteLength);
    this.#view(Uint8Array, start, array.byteLength).set(new Uint8Array(array.buffer, array.byteOffset, array.byteLength));
    return start;
  }

  #putAll(arrays) {
    return this.#put(Uint32Array.from(arrays.map((array) => this.#put(array))));
  }

  #list(item, decode) {
    const found = [];
    for (let pointer; (pointer = item(this.#model, found.length)); ) found.push(decode(pointer));
    return found;
  }

  #shape(tensor) {
    const [rank, sizes] = this.#view(Uint32Array, tensor, 2);
    return [...this.#view(Int32Array, sizes, rank)];
  }

  #text(start) {
    const bytes = this.#view(Uint8Array, start);
    return new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
  }

  #check(status) {
    if (status) throw new Error(this.#text(this.#c.qc_last_error()));
  }
}

// The brightness takes the place of red, with the weights that training used.
function toGrey(rgba) {
  const grey = Uint8ClampedArray.from(rgba);
  for (let i = 0; i < grey.length; i += 4) grey[i] = 0.299 * rgba[i] + 0.587 * rgba[i + 1] + 0.114 * rgba[i + 2];
  return grey;
}
