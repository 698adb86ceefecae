/** Append leases. An inode lists the write handles that want to append, in order, and the first of them may. */
import type { ByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import type { Inode, RequestId } from "../protocol/meta.ts";
import type { InodeRecord } from "./records.ts";

/** Keeps the record small. Any more wait outside the queue. */
const MAX_APPENDERS = 1024;

/** A client has one writer of a file at a time, so a newer handle takes the place of the session's last one. */
export function setAppending(record: InodeRecord, id: RequestId, handle: number, wanted: boolean): InodeRecord {
  const { appenders = [] } = record;
  const { session, sequence } = id;
  const place = appenders.findIndex((each) => each.session === session);
  if ((appenders[place]?.sequence ?? 0) > sequence) return record;
  if (!wanted) return stopAppending(record, session, handle);
  const entry = { session, handle, sequence };
  if (place >= 0) return { ...record, appenders: appenders.with(place, entry) };
  return appenders.length < MAX_APPENDERS ? { ...record, appenders: [...appenders, entry] } : record;
}

export function stopAppending(record: InodeRecord, session: ByteString, handle: number): InodeRecord {
  if (record.appenders === undefined) return record;
  const rest = record.appenders.filter((each) => each.session !== session || each.handle !== handle);
  return { ...record, appenders: rest.length > 0 ? rest : undefined };
}

export function leaseOf({ appenders }: InodeRecord, session: ByteString): Inode["lease"] {
  const place = appenders?.findIndex((each) => each.session === session) ?? -1;
  return place < 0 ? undefined : place === 0 ? "held" : "queued";
}

/** The holder's writes have their offsets already. After a truncate they would land beyond the new end. */
export function checkNoAppender({ appenders }: InodeRecord, session: ByteString): void {
  if (appenders !== undefined && appenders[0]?.session !== session) {
    throw new Fault("Appending", "another client is appending to the file");
  }
}

/** Answers `watchLease`. */
export function leaseIsDue(record: InodeRecord | undefined, session: ByteString, holding: boolean): boolean {
  const count = record?.appenders?.length ?? 0;
  const lease = record && leaseOf(record, session);
  if (holding) return lease !== "held" || count > 1;
  return lease === "held" || (lease === undefined && count < MAX_APPENDERS);
}
