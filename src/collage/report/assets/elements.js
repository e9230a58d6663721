// The page's data, and the makers of its elements. Strings enter the page only as text.

const data = JSON.parse(document.getElementById("data").textContent);
const PAINTS = 7; // besides the host's; see page.css

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const percent = (share) => `${100 * share}%`;
const backendOf = (node) => data.regions[node.region]?.backend ?? "no region";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function styled(made, style) {
  Object.assign(made.style, style);
  return made;
}

function button(className, onClick, ...children) {
  const made = element("button", className, ...children);
  made.addEventListener("click", onClick);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// The class that gives a backend its colour and its pattern.
function paint(backend) {
  const position = data.backends.indexOf(backend);
  return `paint${position > 0 ? ((position - 1) % PAINTS) + 1 : 0}`;
}

function chip(backend) {
  return element("span", "chip", element("i", `fill ${paint(backend.split("/")[0])}`), backend);
}
