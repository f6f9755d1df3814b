// Draws the timeline's lanes. A place across the chart is counted in columns, and each column holds `width` steps.

function element(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function shortNumber(value) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) return value.toExponential(1);
  return value.toLocaleString("en-US", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
}

// Short enough for the margin beside a lane.
function axisNumber(value) {
  if (value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e12)) return value.toExponential(0);
  return value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: Math.abs(value) < 1 ? 2 : 3 });
}

class Chart {
  constructor(box, { width, columns, starts, lanes }) {
    Object.assign(this, { box, width, columns, starts, lanes });
    this.pins = element(box, "div", "pins");
    this.epochs = element(box, "div", "epochs");
    this.views = lanes.map((lane) => this.addLane(lane));
    this.axis = element(box, "div", "steps-axis");
    starts.forEach((start, number) => this.addStart(start, number));
    this.cursor = element(box, "i", "cursor");
    this.cursorLabel = element(this.axis, "b");
    this.firstColumns = new Set(starts.map((start) => start.column));
  }

  // The left edge of a step.
  edgeOf(start, step) {
    return start.column + (step - start.first) / this.width;
  }

  columnOf(start, step) {
    return Math.floor(this.edgeOf(start, step));
  }

  stepsIn(column) {
    const start = this.starts.findLast((each) => each.column <= column);
    const first = start.first + (column - start.column) * this.width;
    return { start, first, last: Math.min(first + this.width - 1, start.last) };
  }

  columnAt(event) {
    const { left, width } = this.box.getBoundingClientRect();
    return Math.max(0, Math.min(this.columns - 1, Math.floor(((event.clientX - left) / width) * this.columns)));
  }

  place(node, from, to) {
    node.style.left = `${(100 * from) / this.columns}%`;
    if (to !== undefined) node.style.width = `${(100 * (to - from)) / this.columns}%`;
    return node;
  }

  addLane(lane) {
    const caption = element(this.box, "p", "lane-caption");
    element(caption, "b", "", lane.title);
    const plot = element(this.box, "div", lane.title === "loss" ? "lane main" : "lane");
    const svg = plot.appendChild(document.createElementNS("http://www.w3.org/2000/svg", "svg"));
    svg.setAttribute("viewBox", `0 0 ${this.columns} 100`);
    svg.setAttribute("preserveAspectRatio", "none");
    const [top, bottom] = ["top", "bottom"].map((side) => element(plot, "small", side));
    return { lane, svg, top, bottom, readout: element(caption, "span", "readout") };
  }

  addStart(start, number) {
    const end = this.columnOf(start, start.last) + 1;
    if (number) this.place(element(this.box, "i", "restart"), start.column);
    if (start.given_up_from !== null) {
      this.place(element(this.box, "i", "given-up"), this.edgeOf(start, start.given_up_from), end);
    }
    for (const [label, first, last] of start.epochs) {
      const name = this.starts.length > 1 ? `start ${number + 1}, ${label}` : label;
      this.place(element(this.epochs, "span", "", name), this.edgeOf(start, first), this.edgeOf(start, last + 1));
    }
    for (const step of start.checkpoints) this.place(element(this.epochs, "i", "saved"), this.edgeOf(start, step));
  }

  // As many round step numbers as there is room for.
  drawAxis() {
    this.axis.querySelectorAll("span").forEach((label) => label.remove());
    const room = (70 * this.columns) / this.box.clientWidth; // for a label, in columns
    const power = 10 ** Math.floor(Math.log10(Math.max(room * this.width, 1)));
    const every = [1, 2, 5, 10].map((times) => times * power).find((steps) => steps >= room * this.width);
    let free = 0;
    for (const start of this.starts) {
      for (let step = start.first; step <= start.last; step = (Math.floor(step / every) + 1) * every) {
        const at = this.edgeOf(start, step + 0.5);
        if (at < free || at > this.columns - 0.3 * room) continue;
        this.place(element(this.axis, "span", at < 0.3 * room ? "first" : "", step), at);
        free = at + 0.8 * room;
      }
    }
  }

  // Each unbroken stretch of values within one start, as points.
  stretches(values, height) {
    const found = [[]];
    values.forEach((value, column) => {
      if (value === null || this.firstColumns.has(column)) found.push([]);
      if (value !== null) found.at(-1).push([column + 0.5, height(value)]);
    });
    const dash = ([x, y]) => [[x - 0.4, y], [x + 0.4, y]];
    return found.filter((points) => points.length).map((points) => (points.length > 1 ? points : dash(points[0])));
  }

  drawLanes(pickedRow, isLogarithmic) {
    for (const { lane, svg, top, bottom } of this.views) {
      const peaks = lane.peaks.map((peak) => peak && peak[0]);
      const known = [...peaks, ...lane.rows.flat()].filter((value) => value !== null);
      const isLog = isLogarithmic && known.some((value) => value > 0);
      const least = isLog ? Math.min(...known.filter((value) => value > 0)) : Math.min(0, ...known);
      const most = Math.max(0, ...known);
      const scale = (value) => (isLog ? Math.log(Math.max(value, least) / least) : value - least);
      const height = (value) => +(98 - (94 * scale(value)) / (scale(most) || 1)).toFixed(2);
      const line = (values) => this.stretches(values, height).map((points) => `M${points.join(" ")}`).join("");
      const means = this.stretches(lane.means, height);
      const band = this.stretches(peaks, height).map((points, at) => [...points, ...means[at].toReversed()]);
      const paths = [
        ["broken", lane.not_finite.map((column) => `M${column} 0h1v100h-1z`).join("")],
        ["band", band.map((points) => `M${points.join(" ")}z`).join("")],
        ...(lane.rows.length > 1 ? lane.rows.map((row) => ["thin", line(row)]) : []),
        ["mean", line(lane.means)],
        ["picked", pickedRow === null ? "" : line(lane.rows[pickedRow])],
      ];
      svg.replaceChildren();
      for (const [className, outline] of paths.filter((path) => path[1])) {
        const path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
        path.setAttribute("class", className);
        path.setAttribute("d", outline);
      }
      top.textContent = axisNumber(most);
      bottom.textContent = axisNumber(least);
    }
  }

  // Puts the cursor on a column, and gives each lane's values there.
  read(column, pickedRow, pickedName) {
    const { first, last } = this.stepsIn(column);
    this.place(this.cursor, column + 0.5);
    this.place(this.cursorLabel, column + 0.5).textContent = first === last ? first : `${first}-${last}`;
    this.cursorLabel.style.translate = `${(-100 * (column + 0.5)) / this.columns}%`; // so that it stays on the axis
    for (const { lane, readout } of this.views) {
      const parts = lane.not_finite.includes(column) ? ["NaN or infinite"] : [];
      if (lane.peaks[column]) {
        const [value, rank, step] = lane.peaks[column];
        const where = [lane.rows.length > 1 ? ` on rank ${rank}` : "", this.width > 1 ? ` in step ${step}` : ""];
        const mean = shortNumber(lane.means[column]);
        if (value === lane.means[column]) parts.push(mean);
        else parts.push(`mean ${mean}`, `highest ${shortNumber(value)}${where.join("")}`);
      }
      const picked = lane.rows[pickedRow]?.[column] ?? null;
      if (picked !== null) parts.push(`${pickedName}: ${shortNumber(picked)}`);
      readout.textContent = parts.join(" · ") || "no value";
    }
  }
}
