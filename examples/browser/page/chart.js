// The loss of each step as a dot, on a logarithmic axis.

const [LEFT, TOP, BOTTOM] = [70, 10, 270];
const RIGHT_MARGIN = 18;

// Draws in CSS pixels, so that the labels keep their size on a narrow screen.
export function draw(svg, steps, planned) {
  const powers = steps.filter(({ loss }) => loss > 0).map(({ loss }) => Math.log10(loss));
  const [highest, lowest] = [Math.ceil(Math.max(1, ...powers)), Math.floor(Math.min(-2, ...powers))];
  // A loss that rounds to 0 has no logarithm, and gets a line of its own.
  const floor = powers.length < steps.length ? lowest - 1 : lowest;
  const height = (power) => TOP + ((BOTTOM - TOP) * (highest - power)) / (highest - floor);
  const right = svg.clientWidth - RIGHT_MARGIN;
  const across = (step) => LEFT + ((right - LEFT) * step) / planned;
  const shapes = [];
  const add = (tag, attributes, text = "") => {
    const shape = document.createElementNS(svg.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    shape.textContent = text;
    shapes.push(shape);
  };
  for (let power = floor; power <= highest; power++) {
    const label = power < lowest ? "0" : power < -3 ? `1e${power}` : Number(`1e${power}`);
    add("line", { x1: LEFT, x2: right, y1: height(power), y2: height(power) });
    add("text", { x: LEFT - 8, y: height(power) + 4, "text-anchor": "end" }, label);
  }
  for (let quarter = 0; quarter <= 4; quarter++) {
    const step = Math.round((planned * quarter) / 4);
    add("text", { x: across(step), y: BOTTOM + 20, "text-anchor": "middle" }, step);
  }
  add("text", { x: across(planned / 2), y: BOTTOM + 40, "text-anchor": "middle" }, "step");
  add("text", { transform: `translate(12 ${(TOP + BOTTOM) / 2}) rotate(-90)`, "text-anchor": "middle" }, "loss");
  steps.forEach(({ loss, branch }, index) => {
    const power = loss > 0 ? Math.log10(loss) : floor;
    add("circle", { cx: across(index + 1), cy: height(power), r: 2.5, class: branch, "data-loss": loss });
  });
  svg.replaceChildren(...shapes);
}
