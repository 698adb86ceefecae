import type { Hold, Inode } from "../protocol/meta.ts";
import type { FileContext } from "./context.ts";
import { catchUpInode, type FileInode, isFile } from "./file-state.ts";
import { OpenFile } from "./open-file.ts";

/** A reply made before a file's last commit can arrive after its close. These many closes are kept to correct it. */
const CLOSES_KEPT = 1024;
/** With more files open than this, a removal holds whichever file it hits, and does not list them. */
const MAX_LISTED = 128;

/** The files that one client has open, or is opening. */
export class OpenFiles {
  readonly #context: FileContext;
  readonly #files = new Map<number, OpenFile>();
  /** Oldest first. */
  readonly #closed = new Map<number, FileInode>();

  constructor(context: FileContext) {
    this.#context = context;
  }

  get(inode: number): OpenFile | undefined {
    return this.#files.get(inode);
  }

  /** Keeps the file's state for as long as `work` takes. */
  async using<T>(inode: number, work: (file: OpenFile) => Promise<T>): Promise<T> {
    const file = this.#files.get(inode) ?? new OpenFile(this.#context, inode, this.#closed.get(inode));
    this.#files.set(inode, file);
    this.#closed.delete(inode);
    file.users++;
    try {
      return await work(file);
    } finally {
      this.leave(file);
    }
  }

  leave(file: OpenFile): void {
    if (--file.users > 0) return;
    this.#files.delete(file.id);
    for (const hold of file.holds) this.#context.session.release(hold);
    if (file.committed) this.#closed.set(file.id, file.committed);
    if (this.#closed.size > CLOSES_KEPT) this.#closed.delete(this.#closed.keys().next().value as number);
  }

  /** Adds what this client knows, and the service may not, to an inode from a reply. */
  async present(inode: Inode): Promise<Inode> {
    if (!isFile(inode)) return inode;
    const file = this.#files.get(inode.id);
    if (file === undefined) return catchUpInode(inode, this.#closed.get(inode.id));
    await file.absorb(inode);
    const attributes = file.attributes();
    await this.#context.pages?.beforeLength(inode.id, attributes.length);
    return attributes;
  }

  /** Makes a request that may take a file's last name, so that the file lives on while it is open here. */
  async holding<T>(request: (hold?: Hold) => Promise<T>, held: (reply: T) => Inode | undefined): Promise<T> {
    if (this.#files.size === 0) return request();
    const { session } = this.#context;
    const only = this.#files.size <= MAX_LISTED ? [...this.#files.keys()] : undefined;
    const [handle, reply] = await session.acquire((handle) => request({ handle, only }));
    const inode = held(reply);
    const file = inode && this.#files.get(inode.id);
    if (file) file.holds.push(handle);
    else if (inode) session.release(handle);
    else session.forget();
    return reply;
  }
}
