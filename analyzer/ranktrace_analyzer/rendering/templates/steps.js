// Choosing a step in the timeline. The samples of each kept step wait in a <template>.

function startTimeline(box) {
  const byId = (id) => document.getElementById(id);
  const curves = JSON.parse(byId("curves").textContent);
  const chart = new Chart(box, { ...curves, lanes: [...curves.lanes, ...JSON.parse(byId("waits").textContent)] });
  const { starts } = chart;
  const ranks = byId("rank");
  const pickedRow = () => (ranks?.value ? +ranks.value : null);
  const read = (column) => chart.read(column, pickedRow(), ranks?.selectedOptions[0].text);

  // A place is a start and a step in it.
  const placeOf = (number, step) => ({ start: starts[number], step, column: chart.columnOf(starts[number], step) });
  const placeIn = ({ dataset }) => placeOf(+dataset.start, +dataset.step);
  const compare = (one, other) => one.start.column - other.start.column || one.step - other.step;
  const templates = [...document.querySelectorAll("template[data-step]")];
  const kept = templates.map(placeIn); // the most wanted first
  const marks = [...document.querySelectorAll(".marks button")];
  const keptBeside = (place, side) =>
    kept.filter((each) => side * compare(each, place) > 0).sort((one, other) => side * compare(one, other))[0];
  let chosen;

  function describe({ start, step }) {
    const parts = [`Step ${step}`];
    if (starts.length > 1) parts.push(`start ${starts.indexOf(start) + 1}`);
    parts.push(...start.epochs.filter(([, first, last]) => first <= step && step <= last).map(([label]) => label));
    if (start.checkpoints.includes(step + 1)) parts.push("then a checkpoint");
    if (start.given_up_from !== null && step >= start.given_up_from) parts.push("given up at a restart");
    return parts.join(" · ");
  }

  function explainAbsence({ start, step }) {
    const namesAttempt = start.attempt !== null && starts.some((each) => each.attempt > 1);
    const options = `--step ${step}${namesAttempt ? ` --attempt ${start.attempt}` : ""}`;
    const note = byId("not-kept");
    note.replaceChildren("This page has no samples of this step. The arrows go to steps that it kept, and ");
    element(note, "code", "", `ranktrace show TRACE ${options}`);
    note.append(" lists any step's.");
    if (start.attempt === null) note.append(" This start is an earlier run: give its trace, or its number in --run.");
  }

  function choose(place) {
    chosen = place;
    const own = templates.filter((_, at) => compare(kept[at], place) === 0);
    byId("chosen-step").textContent = describe(place);
    byId("samples").replaceChildren(...own.map((template) => template.content.cloneNode(true)));
    // One sample is opened: the first, unless nothing ranks them and a finding names another.
    const samples = [...byId("samples").querySelectorAll("details:has(.turns, .origin)")];
    const telling = samples.find((sample) => sample.querySelector(".share, .badge")) ?? samples[0];
    telling?.toggleAttribute("open");
    byId("not-kept").hidden = own.length > 0;
    explainAbsence(place);
    byId("earlier").ariaDisabled = !keptBeside(place, -1);
    byId("later").ariaDisabled = !keptBeside(place, 1);
    for (const mark of marks) mark.ariaPressed = compare(placeIn(mark), place) === 0;
    box.ariaValueNow = place.column;
    box.ariaValueText = describe(place);
    read(place.column);
  }

  // A column stands for the most wanted of its kept steps, or else for its first.
  function placeAt(column) {
    const { start, first } = chart.stepsIn(Math.max(0, Math.min(chart.columns - 1, column)));
    return kept.find((each) => each.column === column) ?? placeOf(starts.indexOf(start), first);
  }

  // Columns may be thinner than a finger, so a kept step draws the pointer to it, and a marked one most.
  function placeNear(event) {
    const column = chart.columnAt(event);
    const pixels = (place) => (Math.abs(place.column - column) * box.clientWidth) / chart.columns;
    const nearest = (places) =>
      places.filter((place) => pixels(place) <= 8).sort((one, other) => pixels(one) - pixels(other))[0];
    const isThin = box.clientWidth / chart.columns < 6;
    return (isThin && (nearest(marks.map(placeIn)) ?? nearest(kept))) || placeAt(column);
  }

  function followLink() {
    const [, number, step] = location.hash.match(/^#step-(\d+)-(\d+)$/)?.map(Number) ?? [];
    const start = starts[number - 1];
    if (!start || step < start.first || step > start.last) return;
    choose(placeOf(number - 1, step));
    byId("timeline").scrollIntoView();
    box.focus({ preventScroll: true });
  }

  function draw() {
    chart.drawLanes(pickedRow(), byId("logarithmic").checked);
    read(chosen.column);
  }

  const moves = {
    ArrowLeft: () => placeAt(chosen.column - 1),
    ArrowRight: () => placeAt(chosen.column + 1),
    PageUp: () => keptBeside(chosen, -1),
    PageDown: () => keptBeside(chosen, 1),
    Home: () => placeOf(0, starts[0].first),
    End: () => placeOf(starts.length - 1, starts.at(-1).last),
  };
  box.addEventListener("keydown", (event) => {
    if (!(event.key in moves) || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(moves[event.key]() ?? chosen);
  });
  box.addEventListener("click", (event) => choose(placeNear(event)));
  box.addEventListener("pointermove", (event) => read(placeNear(event).column));
  box.addEventListener("pointerleave", () => read(chosen.column));
  byId("earlier").addEventListener("click", () => choose(moves.PageUp() ?? chosen));
  byId("later").addEventListener("click", () => choose(moves.PageDown() ?? chosen));
  document.querySelector(".controls").addEventListener("change", draw);
  addEventListener("hashchange", followLink);
  new ResizeObserver(() => chart.drawAxis()).observe(box);

  for (const place of kept) chart.place(element(chart.axis, "i"), place.column + 0.5);
  // The gravest pin is drawn last, over any other in its column.
  for (const mark of marks.toSorted((one, other) => other.dataset.order - one.dataset.order)) {
    chart.place(element(chart.pins, "i", mark.className), placeIn(mark).column + 0.5);
    mark.addEventListener("click", () => choose(placeIn(mark)));
  }
  choose(kept[0] ?? placeAt(0));
  draw();
  followLink();
}

document.querySelectorAll("#chart").forEach(startTimeline);
