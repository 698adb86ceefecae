/** Test data made of equal cells, each filled from one number, so that any bytes tell which write they came from. */

/** What a hole reads as. */
export const ZERO_CELL = 0;

/** Stamps are below 2^16, and none is zero. */
export function fillCells(stamp: number, count: number, cellBytes: number): Buffer {
  // Seven bytes, so that data which has slipped by a sector or a page no longer matches.
  const pattern = Buffer.of(stamp, stamp >> 8, stamp * 7, stamp * 13, stamp * 29, stamp * 31, stamp * 61);
  const cell = Buffer.allocUnsafe(cellBytes).fill(pattern);
  return Buffer.allocUnsafe(count * cellBytes).fill(cell);
}

/** Throws unless every byte is what some write put there. */
export function readCells(data: Buffer, cellBytes: number, where: string): number[] {
  if (data.length % cellBytes !== 0) throw new Error(`${where}: ${data.length} bytes end in the middle of a cell`);
  const stamps = [];
  for (let at = 0; at < data.length; at += cellBytes) {
    const stamp = data.readUInt16LE(at);
    if (fillCells(stamp, 1, cellBytes).compare(data, at, at + cellBytes) !== 0) {
      throw new Error(`${where}: the cell at byte ${at} holds bytes that nobody wrote`);
    }
    stamps.push(stamp);
  }
  return stamps;
}
