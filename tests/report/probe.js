// Runs around the pages, which are in frames, and writes down what the browser made of each.
function luminance(color) {
  const [r, g, b] = color.match(/[\d.]+/g).map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b;
}

function contrast(element) {
  let behind = element;
  while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
  const ends = [getComputedStyle(element).color, getComputedStyle(behind).backgroundColor];
  const [a, b] = ends.map((color) => luminance(color) + 0.05);
  return Math.max(a / b, b / a);
}

function probe(frame) {
  const page = frame.contentDocument;
  const all = (selector) => [...page.querySelectorAll(selector)];
  const hasText = (element) => [...element.childNodes].some((node) => node.data?.trim());
  const box = (element) => element.getBoundingClientRect();
  const area = page.querySelector("rect.finite");
  return {
    text: page.body.innerText,
    intruders: all("script, img, link, iframe, [src], [href], [onerror], [onclick]").length,
    requests: frame.contentWindow.performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    brightness: luminance(getComputedStyle(page.querySelector(".finitely")).backgroundColor),
    contrast: Math.min(...all(".sheet :not(svg *)").filter(hasText).map(contrast)),
    marked: all(".hit").map((line) => line.textContent),
    cells: all("rect.inf, rect.nan").map((cell) => (box(cell).top - box(area).top) / box(area).height),
    charts: all("svg.chart:has(line.limit)").map((chart) => ({
      highest: Math.min(...[...chart.querySelectorAll("polyline")].map((line) => box(line).top)),
      limit: box(chart.querySelector("line.limit")).top,
    })),
  };
}

addEventListener("load", () => {
  const frames = [...document.querySelectorAll("iframe")];
  const seen = Object.fromEntries(frames.map((frame) => [frame.name, probe(frame)]));
  document.body.textContent = JSON.stringify(seen);
});
