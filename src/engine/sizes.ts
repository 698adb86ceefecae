import { KiB, MiB } from "../core/bytes.ts";

/** Bounds that may differ from one opening of a disk to the next. */
export interface EngineSizes {
  /** Of each of the journal's two files. */
  readonly journalBytes: number;
  /** Groups start at multiples of this, so that writing one cannot tear another. A multiple of 512. */
  readonly journalAlignBytes: number;
  /** A change that writes no more than this travels in the journal. */
  readonly smallBytes: number;
  /** How long a commit mark waits for a group to ride with. */
  readonly lazyMs: number;
  /** Changed chunks that start a checkpoint. */
  readonly dirtyChunks: number;
  /** For the records of unchanged chunks. Those of changed ones start a checkpoint at half of this. */
  readonly cacheBytes: number;
  /** Pools take space from the device, and give it back, in slabs of this size or of one block. A power of two. */
  readonly slabBytes: number;
  /** The most that a pool grows by at once, unless one block is larger. */
  readonly growthBytes: number;
  /** A slab that stays empty for this long goes back to the device. */
  readonly idleMs: number;
  /** The least held on the device, to be given up bit by bit when it is full. */
  readonly ballastBytes: number;
  /** Free space that new data may not take, up to a sixteenth of the disk. */
  readonly headroomBytes: number;
}

export const DEFAULT_SIZES: EngineSizes = {
  journalBytes: 12 * MiB,
  journalAlignBytes: 4 * KiB,
  smallBytes: 64 * KiB,
  lazyMs: 100,
  dirtyChunks: 8192,
  cacheBytes: 32 * MiB,
  slabBytes: MiB,
  growthBytes: 32 * MiB,
  idleMs: 5000,
  ballastBytes: 16 * MiB,
  headroomBytes: 512 * MiB,
};
