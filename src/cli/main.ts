/** The command line. A verb's code is loaded only when it runs. */
import { readFileSync } from "node:fs";
import { constants } from "node:os";
import { Argument, Command, Option } from "commander";
import { exactArguments } from "./operands.ts";
import { complain, isErrno, warn } from "./terminal.ts";
import { addDisk, byteLimit, chunkSize, countUpTo, inodeLimit, ipAddress, moment, somePath } from "./values.ts";

const MAX_NODES = 64;
const MAX_REPLICAS = 8;
const MAX_SERVICES = 8;
const MAX_U32 = 2 ** 32 - 1;

const JSON_LINES = "an object on a line for each path";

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

/** Declares a verb that has actions. Its module has a function for each, and the first is the default. */
function family(name: string, description: string, ...lines: string[]) {
  const parent = program
    .command(name)
    .description(description)
    .addHelpText("after", examples(...lines));
  return (usage: string, summary: string, ...aliases: string[]): Command => {
    const command = parent.command(usage, { isDefault: parent.commands.length === 0 });
    const own = lines.filter((line) => line.startsWith(`${name} ${command.name()} `));
    return command
      .description(summary)
      .aliases(aliases)
      .option("--json", JSON_LINES)
      .addHelpText("after", examples(...own))
      .action(async () => {
        const actions = await import(`./verbs/${name}.js`);
        await actions[command.name()](...command.processedArgs, command.optsWithGlobals());
      });
  };
}

/** Another spelling of a flag, which the help leaves out. */
function variant<T>(flags: string, parse?: (text: string) => T): Option {
  const option = new Option(flags).hideHelp();
  return parse === undefined ? option : option.argParser(parse);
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
  .option("--disk <path[:size]>", "each of the cluster's disks, if its directory is lost too", addDisk)
  .option("--yes", "go on although more than the last moments may be lost");

verb(
  "mount",
  "Mount the file system, or one directory of it",
  "mount mnt --detach",
  "mount catena:/datasets /mnt/datasets --read-only --detach",
  "mount /mnt/catena --cluster /etc/catena/cluster.toml",
)
  .usage("[options] [catena:/path] <dir>")
  .argument("<dir...>", "an empty directory, after the one of the cluster to mount (default: catena:/)")
  .option("-r, --read-only", "refuse every change")
  .option("--subdir <path>", "another way to name the directory of the cluster", somePath)
  .addOption(variant("--ro").implies({ readOnly: true }))
  .addOption(variant("--readonly").implies({ readOnly: true }))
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
  .argument("<id>", "the chain, as `catena status` shows it", countUpTo(MAX_U32))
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

verb("rm <paths...>", "Remove files, in the cluster or on a mount", "rm catena:/old.pt", "rm -r mnt/runs/17")
  .option("-r, --recursive", "remove directories and all in them, at once whatever their size")
  .addOption(variant("-R"))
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
  JSON_LINES,
);

verb("du [paths...]", "Show how much directories hold, without a walk", "du mnt/runs/*", "du --json catena:/datasets")
  .option("-b, --bytes", "show exact sizes")
  .option("--json", JSON_LINES)
  .addOption(variant("-s, --summarize"))
  .addOption(variant("-h, --human-readable"))
  .helpOption("--help");

const layout = family(
  "layout",
  "Show how files are striped, or set it for what is made in a directory",
  "layout mnt/datasets",
  "layout show --json catena:/datasets/train.bin",
  "layout set mnt/checkpoints --chunk-size 4M --stripe 32",
);
for (const action of [layout("show [paths...]", "Show it", "get"), layout("set <dirs...>", "Change it")]) {
  action
    .option("--table <id>", "set the chain table", countUpTo(MAX_U32))
    .option("--chunk-size <size>", "set the size of a chunk: a power of two from 4K to 64M", chunkSize)
    .option("--stripe <n>", "set how many chains a file is spread over", countUpTo(MAX_U32))
    .addOption(variant("--chain-table <id>", countUpTo(MAX_U32)))
    .addOption(variant("--chunk <size>", chunkSize))
    .addOption(variant("--stripe-size <n>", countUpTo(MAX_U32)));
}

const quota = family(
  "quota",
  "Show or set the most that a directory may hold",
  "quota show mnt/team",
  "quota set mnt/team --bytes 10G --inodes 1M",
  "quota set catena:/team --inodes none",
  "quota clear mnt/team",
);
for (const action of [
  quota("show [paths...]", "Show the quotas that hold there, nearest first", "get", "list", "ls"),
  quota("set <dirs...>", "Set either limit, or both"),
]) {
  action
    .option("--bytes <size>", "limit the sum of the files' lengths, or lift that with `none`", byteLimit)
    .option("--inodes <n>", "limit the number of files and directories, or lift that with `none`", inodeLimit)
    .addOption(variant("--size <size>", byteLimit))
    .addOption(variant("--files <n>", inodeLimit));
}
quota("clear <dirs...>", "Lift both limits", "remove", "rm", "unset", "delete");

const trash = family(
  "trash",
  "List, restore or end what was deleted",
  "trash list mnt/runs",
  "trash restore mnt/runs/17",
  "trash restore mnt/runs --since 10m",
  "trash restore catena:/best.pt --to catena:/best.old.pt",
  "trash empty mnt/runs",
  "trash time mnt/scratch 0",
  "trash time catena:/datasets 7d",
);
trash("list [paths...]", "List what was deleted at or below the paths", "ls").option(
  "-a, --all",
  "also list each name that went with its directory",
);
trash("restore <paths...>", "Bring back what had these paths; a directory comes with its content", "undelete")
  .option("--to <path>", "put it at another path", somePath)
  .option(
    "--inode <n>",
    "choose among several that had the path (default: the last)",
    countUpTo(Number.MAX_SAFE_INTEGER),
  )
  .option("--since <time>", "all that was deleted in the directory since then, such as 10m or a date", moment)
  .addOption(new Option("-a, --all", "all that was deleted in the directory, at any time").conflicts("since"));
trash("empty <paths...>", "End for good what was deleted at or below the paths", "purge")
  .addOption(variant("-y, --yes"))
  .addOption(variant("-f, --force"));
trash("time [dir] [time]", "Show or set how long the trash keeps things: 0, 2h, 7d or inherit", "keep", "retention");

process.stdout.on("error", (error) => {
  // The reader has all that it wants, as with `| head`. End as other programs do on SIGPIPE.
  if (isErrno(error, "EPIPE")) process.exit(128 + constants.signals.SIGPIPE);
  complain(error);
  process.exit();
});

await program.parseAsync(exactArguments(), { from: "user" }).catch(complain);
