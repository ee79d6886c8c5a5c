const $ = (selector) => document.querySelector(selector);
const { groups, listed } = JSON.parse($("#data").textContent);
const fold = (text) => text.normalize("NFC").toLowerCase();

// Strings go in as text, never as markup.
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function show(button) {
  const [count, rows] = groups[button.dataset.group];
  const figures = [], names = [];
  for (const [name, answer, jpeg] of rows.map((row) => listed[row])) {
    if (jpeg) {
      const picture = Object.assign(element("img"), { src: `data:image/jpeg;base64,${jpeg}`, alt: name });
      figures.push(element("figure", picture, element("figcaption", element("b", answer), name)));
    } else {
      names.push(element("li", `${name}: ${answer}`));
    }
  }
  $("dialog h2").textContent = `${button.title}: ${count} picture${count === 1 ? "" : "s"}`;
  $("dialog .figures").replaceChildren(...figures);
  $("dialog ul").replaceChildren(...names);
  $("dialog p").textContent = count > rows.length ? `And ${count - rows.length} more.` : "";
  $("dialog").showModal();
  $("dialog").scrollTop = 0;
}

document.addEventListener("click", ({ target, clientX, clientY }) => {
  const button = target.closest("[data-group]");
  if (button) show(button);
  if (target === $("dialog")) {
    const { left, top, right, bottom } = target.getBoundingClientRect();
    if (clientX < left || clientX > right || clientY < top || clientY > bottom) target.close();
  }
});

$(".matrix")?.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
  let cell = event.target.closest("td");
  if (!step || !cell) return;
  event.preventDefault();
  do {
    cell = event.currentTarget.rows[cell.parentNode.rowIndex + step[0]]?.cells[cell.cellIndex + step[1]];
  } while (cell && !cell.querySelector("button"));
  cell?.querySelector("button").focus();
});

$("#search")?.addEventListener("input", ({ target }) => {
  for (const row of $("#class-table tbody").rows) {
    row.hidden = !fold(row.cells[0].textContent).includes(fold(target.value.trim()));
  }
});
