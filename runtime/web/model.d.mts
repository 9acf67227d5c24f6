/** RGBA bytes, row after row, as a canvas's `getImageData` gives them. */
export interface Photo {
  data: Uint8ClampedArray | Uint8Array;
  width: number;
  height: number;
}

export interface PhotoResult {
  outputs: Float32Array[];
  /** The input's point (x, y) is (left + x * xStep, top + y * yStep) in the photo. */
  placement: { left: number; top: number; xStep: number; yStep: number };
}

/** In the photo's pixels. `label` indexes `classes`. */
export interface Box {
  left: number;
  top: number;
  right: number;
  bottom: number;
  score: number;
  label: number;
}

export interface Model {
  readonly task: "classification" | "segmentation" | "detection";
  /** One sample's, in PyTorch's axis order. */
  readonly inputShapes: number[][];
  readonly outputShapes: number[][];
  /** Empty if the model names none. */
  readonly classes: string[];
  /** Each input holds the same number of samples, normalised as in training. */
  run(...inputs: Float32Array[]): Float32Array[];
  /** Resizes, crops and normalises a photo of any size as the model was evaluated, and runs it. */
  runPhoto(photo: Photo): PhotoResult;
  /** A detector's boxes, best first. */
  findBoxes(result: PhotoResult, minScore?: number, mostOverlap?: number): Box[];
}

/**
 * @param source The .wasm file's URL, path or bytes; by default the file beside this module.
 * @param trace Is given the bytes that each step writes, for `qcompile verify`.
 */
export function load(
  source?: URL | string | BufferSource,
  trace?: (bytes: Uint8Array) => void,
): Promise<Model>;
