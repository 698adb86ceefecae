export { unmount as run } from "../mounts.ts";
