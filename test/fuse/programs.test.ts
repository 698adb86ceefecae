/** Everyday programs, unchanged, on a mount. What one mount makes, the other checks. */

import { spawnSync } from "node:child_process";
import { expect, test } from "vitest";
import { GIT, needs, needsProgram, REPOSITORY } from "../e2e/harness.ts";
import { twoMounts } from "./two-mounts.ts";

const { sh } = twoMounts();

/** A local tree with links of both kinds, a pipe, a hole, odd modes and a name that is not UTF-8. */
const MAKE_TREE = `
  tree=$(mktemp -d -p "$PWD"); cp -a "${REPOSITORY}/src/meta" "$tree"; cd "$tree"
  ln meta/files.ts hard; ln -s meta/files.ts soft; mkfifo pipe; truncate -s 5M sparse; echo end >> sparse
  echo x > $'\\xff name'; mkdir -m 2750 group; chmod 400 hard
  find . -exec touch -hd '2001-02-03 04:05:06.789012345' {} +`;
const DESCRIBE = `describe() {
  (cd "$1"; find . -mindepth 1 ! -type d -printf '%p %y %m %n %s %T@ %l\\n' -o -printf '%p %m %T@\\n' | sort
   find . -type f -print0 | sort -z | xargs -0 sha1sum)
}`;

const PROGRAMS = {
  git: `
    cd "$A"; git init -q -b main repo; cd repo; cp -r "${REPOSITORY}/src/meta" .; git add .; ${GIT} commit -qm first
    git switch -qc side; git mv meta moved; ${GIT} commit -qm moved; git switch -q main
    cd "$B/repo"; echo "// more" >> meta/files.ts; ${GIT} commit -qam more; ${GIT} merge -q --no-edit side > /dev/null
    git gc -q --prune=now; cd "$A/repo"; git fsck --full --strict; sleep 1.1
    test -z "$(git status --porcelain)"; tail -n 1 moved/files.ts | grep -q more`,
  rsync: `
    ${DESCRIBE}; ${MAKE_TREE}
    rsync -aHS ./ "$A/"; diff <(describe .) <(describe "$B")
    echo more >> sparse; rm -r meta/l*; touch -d 2002-03-04 meta; sleep 1.1; rsync -aH --delete --inplace ./ "$B/"; sleep 1.1
    diff <(describe .) <(describe "$A"); test -z "$(rsync -aHci ./ "$A/")"`,
  tar: `
    ${DESCRIBE}; ${MAKE_TREE}
    tar -cS --format=posix . | tar -xpC "$A"; diff <(describe .) <(describe "$B")
    cp -al "$A/meta" "$A/snapshot"; rm -r "$A/meta"; diff -r meta "$B/snapshot"`,
  python3: `
    python3 -m venv "$A/env"; "$A/env/bin/pip" --version | grep -q "$A/env"
    "$B/env/bin/python" -c 'import pip, sys; assert pip.__file__.startswith(sys.argv[1])' "$B"`,
  npm: `
    cd "$A"; cp -r "${REPOSITORY}/node_modules/commander" .; export npm_config_cache=$A/cache npm_config_offline=true
    npm pack --silent --ignore-scripts ./commander > name; echo '{}' > package.json
    npm install --silent --no-audit "./$(cat name)"; sleep 1.1; cd "$B"; npm ci --silent --no-audit
    node -e 'new (require("commander").Command)()'`,
  make: `
    cd "$A"; for i in 1 2 3 4; do echo "int f$i(void) { return $i; }" > f$i.c; done
    echo 'int f1(void), f2(void), f3(void), f4(void); int main(void) { return f1() + f2() + f3() + f4() != 10; }' > main.c
    printf 'main: main.o lib.a\\nlib.a: f1.o f2.o f3.o f4.o\\n\\tar rcs $@ $^\\n' > Makefile
    make -s -j4; "$B/main"; make -sqC "$B"
    sed -i 's/return 4/return 5/' "$B/f4.c"; sleep 1.1; make -s; if "$B/main"; then exit 1; fi`,
};

test.for(Object.entries(PROGRAMS))("%s works", async ([program, script], context) => {
  needsProgram(context, program);
  if (program === "make") needsProgram(context, "cc");
  if (program === "python3")
    needs(context, "Python's venv", spawnSync(program, ["-c", "import ensurepip"]).status === 0);
  expect(await sh(`${script}\necho done`)).toBe("done\n");
});
