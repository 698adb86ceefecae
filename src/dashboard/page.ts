import type { ClusterStatus } from "../protocol/manager.ts";
import { describeStatus, type Table } from "./report.ts";

const REFRESH_SECONDS = 5;

const STYLE = `
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
table { width: 100%; margin-top: 2rem; border-collapse: collapse }
th, td { padding: .3rem 1rem .3rem 0; border-bottom: 1px solid #8884; text-align: left }
td { font-family: ui-monospace, monospace; overflow-wrap: anywhere }`;

export function renderPage(status: ClusterStatus): string {
  const { verdict, space, tables } = describeStatus(status);
  return `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="refresh" content="${REFRESH_SECONDS}">
${element("title", `Catena - ${verdict}`)}
<style>${STYLE}</style>
<h1>Catena</h1>
${element("h2", verdict)}
${element("p", space)}
${tables.map(renderTable).join("\n")}
</html>
`;
}

function renderTable({ header, rows }: Table): string {
  const row = (tag: string, cells: readonly string[]) => `<tr>${cells.map((cell) => element(tag, cell)).join("")}</tr>`;
  return ["<table>", row("th", header), ...rows.map((cells) => row("td", cells)), "</table>"].join("\n");
}

/** The only way that text reaches the page. */
function element(tag: string, text: string): string {
  return `<${tag}>${text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`)}</${tag}>`;
}
