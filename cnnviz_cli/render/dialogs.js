// Each open dialog is an entry in the history, so that Back closes it and stays on the page.
const openDialogs = [];
let returning = false, afterReturn = null, restore = null;

function openDialog(dialog, opener) {
  if (dialog.open) return;
  openDialogs.push({ dialog, opener, top: scrollY });
  dialog.showModal();
  dialog.scrollTop = 0;
  const note = () => history.pushState({ dialogs: openDialogs.length }, "");
  if (returning) afterReturn = note;
  else try { note(); } catch { /* a notebook's frame has no history */ }
}

function closeTop() {
  const { dialog, opener, top } = openDialogs.pop();
  dialog.close();
  restore = () => {
    scrollTo(scrollX, top);
    opener()?.focus();
  };
  restore();
}

function dismiss() {
  closeTop();
  if (afterReturn) afterReturn = null;
  else if (history.state?.dialogs > openDialogs.length) {
    returning = true;
    history.back();
  }
}

addEventListener("popstate", ({ state }) => {
  if (returning) afterReturn?.();
  else while (openDialogs.length > (state?.dialogs ?? 0)) closeTop();
  // Going back to an entry with a #fragment scrolls to it and takes the focus, just after this.
  if (restore && !afterReturn) setTimeout(restore);
  returning = false;
  afterReturn = restore = null;
});

for (const dialog of document.querySelectorAll("dialog")) {
  dialog.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    event.preventDefault();
    dismiss();
  });
  // A phone's own Back gesture closes a dialog without a key.
  dialog.addEventListener("close", () => !dialog.open && openDialogs.at(-1)?.dialog === dialog && dismiss());
  dialog.addEventListener("click", ({ target, clientX, clientY }) => {
    const { left, top, right, bottom } = dialog.getBoundingClientRect();
    const outside = clientX < left || clientX > right || clientY < top || clientY > bottom;
    if (target.closest("[data-close]") || (target === dialog && outside)) dismiss();
  });
}
