// Plots speed against the accuracy budget. The exact plan stands at the left edge.

function showFrontier() {
  const points = data.frontier;
  const logs = points.flatMap(({ loss }) => (loss === null ? [] : [Math.log10(loss)]));
  if (!logs.length) return;
  const [least, most] = [Math.min(...logs), Math.max(...logs)];
  const fastest = Math.max(1.05, ...points.map(({ gain }) => gain));
  const x = ({ loss }) => (loss === null ? 60 : 150 + (400 * (Math.log10(loss) - least)) / (most - least || 1));
  const y = (gain) => 170 - (140 * (gain - 1)) / (fastest - 1);
  const text = (left, top, anchor, words) => shape("text", { x: left, y: top, "text-anchor": anchor }, words);
  const levels = [1, (1 + fastest) / 2, fastest].flatMap((gain) => [
    shape("path", { class: "level", d: `M50,${y(gain)}H620` }),
    text(44, y(gain) + 4, "end", `${gain.toFixed(2)}x`),
  ]);
  let free = 0; // where the next label may stand
  const marks = points.flatMap((point) => {
    const title = shape("title", {}, `${point.label}: ${point.gain.toFixed(2)}x`);
    const dot = { cx: x(point), cy: y(point.gain), r: point.chosen ? 6 : 4, class: point.chosen ? "chosen" : "" };
    const labels = point.chosen ? [text(x(point), y(point.gain) - 12, "middle", "this plan")] : [];
    if (x(point) >= free) {
      labels.push(text(x(point), 195, "middle", point.label));
      free = x(point) + 7 * point.label.length + (point.loss === null ? 40 : 10);
    }
    return [shape("circle", dot, title), ...labels];
  });
  const curve = shape("path", { class: "curve", d: `M${points.map((p) => `${x(p)},${y(p.gain)}`).join("L")}` });
  const frame = { viewBox: "0 0 640 205", role: "img", "aria-label": "Predicted speed over the exact plan, by budget" };
  byId("frontier").querySelector("h2").after(shape("svg", frame, ...levels, curve, ...marks));
}
