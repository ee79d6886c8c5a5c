const $ = (selector) => document.querySelector(selector);
const { groups, listed } = JSON.parse($("#data").textContent);
const fold = (text) => text.normalize("NFC").toLowerCase();

// Strings go in as text, never as markup.
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function showGroup(button) {
  const [count, rows] = groups[button.dataset.group];
  const figures = [], names = [];
  for (const [name, answer, jpeg] of rows.map((row) => listed[row])) {
    if (jpeg) {
      const picture = Object.assign(element("img"), { src: `data:image/jpeg;base64,${jpeg}`, alt: `${name}: ${answer}` });
      const zoom = Object.assign(element("button", picture), { type: "button", className: "zoom" });
      figures.push(element("figure", zoom, element("figcaption", element("b", answer), name)));
    } else {
      names.push(element("li", `${name}: ${answer}`));
    }
  }
  $("#group h2").textContent = `${button.title}: ${count} picture${count === 1 ? "" : "s"}`;
  $("#group .figures").replaceChildren(...figures);
  $("#group ul").replaceChildren(...names);
  $("#group p").textContent = count > rows.length ? `And ${count - rows.length} more, which the CSV lists.` : "";
  openDialog($("#group"), () => button);
}

let enlarged;

function enlarge(button) {
  enlarged = button;
  const { src, alt } = button.querySelector("img");
  Object.assign($("#large img"), { src, alt });
  $("#large h2").textContent = alt;
  // A card's other captions have the file's name, and its heading the answer.
  const card = button.closest(".card"), captions = [...card?.querySelectorAll("figcaption") ?? []];
  const about = card?.matches(".wide, .class") ? [] : captions.map(({ textContent }) => textContent);
  const lines = [card?.querySelector("h3")?.textContent, ...about, card?.querySelector(":scope > p")?.textContent];
  $("#large .name").textContent = lines.filter((line) => line && line !== alt).join(" · ");
  $("#large .key").hidden = !("map" in button.dataset);
  openDialog($("#large"), () => enlarged);
}

function step(by) {
  const all = [...enlarged.closest("section, dialog").querySelectorAll(".zoom")];
  enlarge(all.at((all.indexOf(enlarged) + by) % all.length));
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.dataset.group) showGroup(button);
  if (button?.dataset.step) step(Number(button.dataset.step));
  if (button?.classList.contains("zoom")) enlarge(button);
});

$("#large").addEventListener("keydown", ({ key }) => {
  if (key === "ArrowLeft") step(-1);
  if (key === "ArrowRight") step(1);
});

// An arrow goes to the nearest filled cell on that side, in the same row or column if there is one.
$(".matrix")?.addEventListener("keydown", (event) => {
  const [down, across] = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key] ?? [];
  const from = event.target.closest("td");
  if (down === undefined || !from) return;
  event.preventDefault();
  const ahead = [...event.currentTarget.querySelectorAll("button")].map((button) => {
    const cell = button.closest("td");
    const rows = cell.parentNode.rowIndex - from.parentNode.rowIndex, columns = cell.cellIndex - from.cellIndex;
    const along = rows * down + columns * across, aside = Math.abs(down ? columns : rows);
    return { button, along, cost: along + aside + (aside ? 100 : 0) };
  }).filter(({ along }) => along > 0);
  ahead.sort((a, b) => a.cost - b.cost)[0]?.button.focus();
});

function filter() {
  const wanted = fold($("#search")?.value.trim() ?? "");
  for (const row of $("#class-table tbody")?.rows ?? []) row.hidden = !fold(row.cells[0].textContent).includes(wanted);
}

$("#search")?.addEventListener("input", filter);
// After Back or a reload, the browser refills the field a moment after the page shows.
addEventListener("pageshow", () => setTimeout(filter));
