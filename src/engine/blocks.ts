/** Where blocks lie. A block is a number that holds its size class and its place in that class's pool. */
import { GiB } from "../core/bytes.ts";
import { PAGE_SIZE } from "../core/checksum.ts";
import { must } from "../core/errors.ts";
import type { Disk, DiskFile } from "../sys/disk.ts";
import { ZERO_PAGE } from "./chunk.ts";

/** Powers of two, from 4 KiB to 64 MiB. */
export const CLASS_COUNT = 15;
const CLASS_RADIX = 16;

/** A pool continues in another file after this much, since file systems limit a file's length. */
export const POOL_FILE_BYTES = 1024 * GiB;
/** Well below the kernel's limit on the parts of one write. */
const MAX_PARTS = 256;

export const classBytes = (sizeClass: number): number => PAGE_SIZE << sizeClass;
export const MAX_BLOCK_BYTES = classBytes(CLASS_COUNT - 1);

/** The smallest class that holds this many pages. */
export const classFor = (pages: number): number => (pages <= 1 ? 0 : 32 - Math.clz32(pages - 1));

export const makeBlock = (sizeClass: number, place: number): number => place * CLASS_RADIX + sizeClass;
export const blockClass = (block: number): number => block % CLASS_RADIX;
export const blockPlace = (block: number): number => Math.floor(block / CLASS_RADIX);

const poolOffset = (block: number): number => blockPlace(block) * classBytes(blockClass(block));
const fileId = (block: number): number => makeBlock(blockClass(block), Math.floor(poolOffset(block) / POOL_FILE_BYTES));

/** In the block's file. */
export const pagePosition = (block: number, page: number): number =>
  (poolOffset(block) % POOL_FILE_BYTES) + page * PAGE_SIZE;

/** The size of its blocks in KiB, then its place among the files of its pool. */
const FILE_NAME = /^blocks-(\d+)k-(\d+)$/;
const fileName = (id: number): string => `blocks-${classBytes(blockClass(id)) / 1024}k-${blockPlace(id)}`;

export interface PageWrite {
  readonly page: number;
  readonly data: Uint8Array;
}

export interface FileWrite {
  readonly file: DiskFile;
  readonly position: number;
  readonly parts: Uint8Array[];
  length: number;
  /** Not worth keeping in memory. */
  unread?: boolean;
}

export class BlockFiles {
  readonly #disk: Disk;
  readonly #files = new Map<number, DiskFile>();

  constructor(disk: Disk) {
    this.#disk = disk;
  }

  /** Opens the pool files among `names`. */
  async openExisting(names: readonly string[]): Promise<void> {
    for (const name of [...names].sort()) {
      const match = FILE_NAME.exec(name);
      if (match) await this.#open(makeBlock(classFor((Number(match[1]) * 1024) / PAGE_SIZE), Number(match[2])));
    }
  }

  /** Opens or creates the block's file. */
  open(block: number): Promise<DiskFile> {
    return this.#open(fileId(block));
  }

  async #open(id: number): Promise<DiskFile> {
    const file = this.#files.get(id) ?? (await this.#disk.open(fileName(id)));
    this.#files.set(id, file);
    return file;
  }

  fileOf(block: number): DiskFile {
    return must(this.#files.get(fileId(block)), "the file of a block in use is open");
  }

  all(): DiskFile[] {
    return [...this.#files.values()];
  }

  /** How far the class's pool reached when its files were opened. */
  initialBytes(sizeClass: number): number {
    let reach = 0;
    for (const [id, file] of this.#files) {
      if (blockClass(id) === sizeClass) reach = Math.max(reach, blockPlace(id) * POOL_FILE_BYTES + file.initialLength);
    }
    return reach;
  }

  /** Adds pages to `writes`, joining neighbours. Short pages are padded, so that the kernel need not read them first. */
  gather(writes: FileWrite[], block: number, pages: readonly PageWrite[]): FileWrite[] {
    const file = this.fileOf(block);
    for (const { page, data } of pages) {
      const position = pagePosition(block, page);
      let write = writes.at(-1);
      if (write?.file !== file || write.position + write.length !== position || write.parts.length >= MAX_PARTS) {
        write = { file, position, parts: [], length: 0 };
        writes.push(write);
      }
      const { parts } = write;
      const last = parts.at(-1);
      if (last?.buffer === data.buffer && last.byteOffset + last.length === data.byteOffset) {
        parts[parts.length - 1] = new Uint8Array(last.buffer, last.byteOffset, last.length + data.length);
      } else parts.push(data);
      if (data.length < PAGE_SIZE) parts.push(ZERO_PAGE.subarray(data.length));
      write.length += PAGE_SIZE;
    }
    return writes;
  }
}
