/** The command line. A verb's code is loaded only when it runs. */
import { readFileSync } from "node:fs";
import { constants } from "node:os";
import { Argument, Command, Option } from "commander";
import { complain, isErrno, warn } from "./terminal.ts";
import { addDisk, countUpTo, ipAddress, somePath } from "./values.ts";

const MAX_NODES = 64;
const MAX_REPLICAS = 8;
const MAX_SERVICES = 8;
const MAX_CHAIN_ID = 2 ** 32 - 1;

const { version } = JSON.parse(readFileSync(new URL("../../package.json", import.meta.url), "utf8"));

const program = new Command("catena")
  .description("A chain-replicated distributed file system.")
  .version(version)
  .option("--cluster <file>", "the cluster.toml (default: $CATENA_CLUSTER, else that of a bare `catena up`)", somePath)
  .configureHelp({ showGlobalOptions: true })
  .configureOutput({ outputError: (text) => warn(usageError(text)) })
  .addHelpText("after", examples("up --mount mnt --detach", "cp -r data catena:/data", "status", "help up", "down"));

function usageError(text: string): string {
  const cause = text.replace("error: ", "").trim().replaceAll("\n", " ").replace(/\.$/, "");
  const verb = program.commands.find((command) => command.name() === program.args[0]);
  return `${cause}; see "catena ${verb === undefined ? "" : `${verb.name()} `}--help"`;
}

function examples(...lines: string[]): string {
  return `\nExamples:\n${lines.map((line) => `  catena ${line}`).join("\n")}`;
}

/** Declares a verb. Its module's `run` takes the operands, then the flags. */
function verb(usage: string, description: string, ...lines: string[]): Command {
  const command = program.command(usage).description(description);
  return command.addHelpText("after", examples(...lines)).action(async () => {
    const { run } = await import(`./verbs/${command.name()}.js`);
    await run(...command.processedArgs, command.optsWithGlobals());
  });
}

const dirOption = () =>
  new Option("--dir <dir>", "the cluster's directory (default: ~/.local/share/catena)").argParser(somePath);

verb(
  "up",
  "Create a cluster on this machine, or start what is not running",
  "up --mount mnt --detach",
  "up --dir /srv/catena --disk /ssd1/catena --disk /ssd2/catena --disk /ssd3/catena:500G",
  "up --dir scratch --nodes 1",
)
  .addOption(dirOption())
  .option("--nodes <n>", "storage nodes (default: 3)", countUpTo(MAX_NODES))
  .option("--replicas <n>", "copies of each chunk (default: 3, or the nodes if fewer)", countUpTo(MAX_REPLICAS))
  .option("--disk <path[:size]>", "a directory for chunks; repeat it, and disks go to the nodes in turn", addDisk)
  .option("--managers <n>", "managers (default: 1)", countUpTo(MAX_SERVICES))
  .option("--metas <n>", "metadata services (default: 1)", countUpTo(MAX_SERVICES))
  .option("--listen <address>", "the IP address to serve on (default: 127.0.0.1)", ipAddress)
  .option("--mount <dir>", "also mount it there, making the directory if need be", somePath)
  .option("--detach", "return once it serves; otherwise stay until Ctrl-C stops it");

verb("down", "Flush, unmount and stop a cluster on this machine", "down", "down --dir /srv/catena").addOption(
  dirOption(),
);

verb(
  "rebuild",
  "Make the metadata and the managers' state again from the storage disks, after their disk is lost",
  "rebuild",
  "rebuild --dir /srv/catena --disk /ssd1/catena --disk /ssd2/catena --disk /ssd3/catena",
)
  .addOption(dirOption())
  .option("--disk <path[:size]>", "each of the cluster's disks, if its directory is lost too", addDisk);

verb("mount", "Mount the file system", "mount mnt --detach", "mount /mnt/catena --cluster /etc/catena/cluster.toml")
  .argument("<dir>", "an empty directory", somePath)
  .option("--detach", "return once it serves; otherwise stay until Ctrl-C unmounts it");

verb("umount", "Flush and unmount", "umount mnt").argument("<dir>", "the mount point", somePath);

verb("status", "Show the cluster's health", "status", "status --json | jq .healthy").option("--json", "for programs");

verb(
  "chain",
  "Give up on a chain whose copies are gone for good: list the damaged files, ask, and let writes go on",
  "chain abandon 7",
  "chain abandon 7 --yes",
)
  .addArgument(new Argument("<action>", "what to do").choices(["abandon"]))
  .argument("<id>", "the chain, as `catena status` shows it", countUpTo(MAX_CHAIN_ID))
  .option("--yes", "do not ask");

verb("ls [paths...]", "List directories", "ls", "ls -l catena:/datasets")
  .option("-l, --long", "show mode, links, owner, group, size and time")
  .option("-a, --all", "show names that start with a dot");

verb(
  "cp <paths...>",
  "Copy into, out of or within the cluster; the last path is the destination",
  "cp model.pt catena:/checkpoints/",
  "cp -r catena:/datasets/imagenet /scratch",
).option("-r, --recursive", "copy directories, with their modes and symbolic links");

verb("cat <paths...>", "Print files", "cat catena:/notes.txt");

verb("rm <paths...>", "Remove files", "rm catena:/old.pt", "rm -r catena:/runs/17")
  .option("-r, --recursive", "remove directories and all in them")
  .option("-f, --force", "ignore what does not exist");

verb(
  "mv <paths...>",
  "Rename within the cluster; the last path is the destination",
  "mv catena:/new.pt catena:/best.pt",
);

verb("mkdir <paths...>", "Make directories", "mkdir -p catena:/runs/18/logs").option(
  "-p, --parents",
  "make missing parents, and accept a directory that exists",
);

verb("stat <paths...>", "Show attributes", "stat catena:/best.pt", "stat --json catena:/best.pt | jq .size").option(
  "--json",
  "an object on a line for each path",
);

process.stdout.on("error", (error) => {
  // The reader has all that it wants, as with `| head`. End as other programs do on SIGPIPE.
  if (isErrno(error, "EPIPE")) process.exit(128 + constants.signals.SIGPIPE);
  complain(error);
  process.exit();
});

await program.parseAsync().catch(complain);
