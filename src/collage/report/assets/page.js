// Fills the page: its figures, tables and timeline.

const backendColumns = ["backend", "runner-up"];

function table({ headings, rows, numbers }) {
  const row = (tag, cells) =>
    element(
      "tr",
      "",
      ...cells.map((text, column) => {
        const isBackend = tag === "td" && backendColumns.includes(headings[column]) && text !== "-";
        return element(tag, numbers.includes(column) ? "number" : "", isBackend ? chip(text) : text);
      }),
    );
  const head = element("thead", "", ...(headings.length ? [row("th", headings)] : []));
  return element("table", "", head, element("tbody", "", ...rows.map((cells) => row("td", cells))));
}

// Collage's own sentences mark commands with backticks.
function sentence(text) {
  const pieces = text.split(/`(collage[ .][a-z]+(?: --node NAME)?|InferenceSession)`/);
  return element("p", "", ...pieces.map((piece, i) => (i % 2 ? element("code", "", piece) : piece)));
}

function showSection(id, section) {
  byId(id).hidden = !section.rows.length && !section.sentences.length;
  byId(id).append(
    element("h2", "", section.title),
    section.rows.length ? element("div", "scroll", table(section)) : "",
    ...section.sentences.map(sentence),
  );
}

// Each bar runs from 1x to the speed-up, and its whisker spans the interval.
function showIntervals() {
  const ends = data.speedups.flatMap((speedup) => (speedup ? [speedup.low, speedup.high] : []));
  const [least, most] = [Math.min(1, ...ends), Math.max(1, ...ends)];
  const padding = Math.max(0.08 * (most - least), 0.02);
  const at = (value) => (value - least + padding) / (most - least + 2 * padding);
  const span = (className, a, b, ...text) =>
    styled(element("i", className, ...text), {
      left: percent(at(Math.min(a, b))),
      width: percent(Math.abs(at(b) - at(a))),
    });
  const [head, ...rows] = byId("speed").querySelectorAll("tr");
  head?.append(element("th", "plot", span("tick", 1, 1, "1x")));
  rows.forEach((row, position) => {
    const speedup = data.speedups[position];
    const marks = speedup
      ? [span("bar", 1, speedup.value), span("whisker", speedup.low, speedup.high)]
      : [];
    row.append(element("td", "plot", ...marks, span("axis", 1, 1)));
  });
}

function showTimeline() {
  const isKnown = (key) => data.regions.some((region) => region[key] !== null);
  // A region with no price on the host is drawn there as wide as it is in the plan.
  const before = data.regions.map((region) => Math.max(region.hostCost ?? region.assumedCost, 0));
  const after = data.regions.map((region) => Math.max(region.assumedCost, 0));
  const longest = Math.max(sum(before), sum(after)) || 1;

  function lane(name, time, widths, key, backend) {
    const label = element("p", "line", element("b", "", name), time);
    if (!widths) return [label];
    const bars = widths.map((width, position) => {
      const region = data.regions[position];
      const className = `fill ${paint(backend ?? region.backend)}`;
      const bar = button(className, () => graph.visit(region.chief));
      bar.title = `Region ${position + 1} on ${region.backend}: ${region.hostTime} before, ${region.time} after`;
      bar.tabIndex = -1; // The table of regions serves the keyboard.
      bar.classList.toggle("unpriced", region[key] === null);
      bar.classList.toggle("wide", width / longest > 0.004);
      return styled(bar, { width: percent(width / longest) });
    });
    return [label, element("div", "lane", ...bars)];
  }

  let [top, bottom] = [0, 0];
  const ribbons = data.regions.map((region, position) => {
    const [a, b] = [top, (top += before[position] / longest)];
    const [c, d] = [bottom, (bottom += after[position] / longest)];
    const path = `M${a},0C${a},.5 ${c},.5 ${c},1H${d}C${d},.5 ${b},.5 ${b},0z`;
    return shape("path", { d: path, class: paint(region.backend) });
  });
  const frame = { class: "ribbons", viewBox: "0 0 1 1", preserveAspectRatio: "none" };
  const used = new Set([data.host, ...data.regions.map((region) => region.backend)]);
  const legend = element("span", "legend", ...[...used].map(chip));
  const [hasBefore, hasAfter] = [isKnown("hostCost"), isKnown("assumedCost")];
  byId("timeline").append(
    ...lane(`Before: ${data.host} alone`, data.before, hasBefore && before, "hostCost", data.host),
    hasBefore && hasAfter ? shape("svg", frame, ...ribbons) : "",
    ...lane("After: this plan", data.after, hasAfter && after, "cost").reverse(),
  );
  const faded = byId("timeline").querySelector(".unpriced") ? " A faded one has no price, so its width is a guess." : "";
  const caption = `Regions in running order, at the search's prices.${faded}`;
  byId("timeline").append(element("p", "line quiet", caption, legend));
}

function linkRegions() {
  for (const row of byId("regions").querySelectorAll("tbody tr")) {
    const number = row.cells[0].textContent;
    row.cells[0].replaceChildren(element("button", "link", number));
    row.addEventListener("click", ({ target }) => {
      // A drag that selects a name, to copy it, also ends in a click.
      const isSelecting = !target.matches("button") && !getSelection().isCollapsed;
      if (!isSelecting) graph.visit(data.regions[number - 1].chief);
    });
  }
}

document.title = `${data.title}: Collage report`;
byId("title").append(data.title);
byId("subtitle").append(data.subtitle);
for (const [label, words] of data.summary) {
  byId("summary").firstChild.append(element("dt", "", label), element("dd", "", sentence(words)));
}
byId("figures").append(
  ...data.figures.map(([figure, meaning]) =>
    element("div", "", element("strong", "", figure), element("span", "quiet", meaning)),
  ),
);
for (const [id, section] of Object.entries(data.sections)) showSection(id, section);
showIntervals();
showFrontier();
showTimeline();
linkRegions();
if (!data.hasEdges) byId("graph-help").prepend("Arrows show only the running order. ");
graph.open([data.root]);
const costliest = data.sections.regions.rows[0];
if (costliest) graph.select(data.regions[costliest[0] - 1].chief);
byId("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
