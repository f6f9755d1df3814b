document.getElementById("copy").addEventListener("click", async ({ target }) => {
  const box = document.getElementById("markdown");
  box.select();
  try {
    await navigator.clipboard.writeText(box.value);
    target.textContent = "Copied";
  } catch {
    // Some viewers refuse the clipboard to a local file.
    target.textContent = document.execCommand("copy") ? "Copied" : "Selected: press Ctrl+C";
  }
});
