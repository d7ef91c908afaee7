// Plots the JSON that plot_data.py embeds in each run's <article>.
"use strict";

// Sizes in pixels.
const ROW_HEIGHT = 172;
const PLOT_HEIGHT = 122;
const TITLE_HEIGHT = 22;
const TOP_MARGIN = 56;
const BOTTOM_MARGIN = 42;
const LEGEND_WIDTH = 190;
const MIN_WIDTH_FOR_LEGEND = 700;

const COLOR_COUNT = 8; // page.css defines --color0 to --color7.
const MAX_EPOCH_LABELS = 12; // More would overlap.
const EPOCH_LABEL_WIDTH_FRACTION = 1 / 20; // Of the x axis. A label closer to its end would be clipped.
const MARKER_LABEL_ROWS = 3; // Consecutive labels are staggered so that they don't overlap.
const MIN_POINTS_WITHOUT_MARKERS = 60;
const MAX_OPAQUE_LINES = 4;
const LIMIT_HEADROOM = 1.03; // Keeps a limit's line inside the plot.
const END_HEADROOM = 1.005; // Keeps a marker at the end of the run inside the plot.

const root = document.documentElement;
const themeButton = document.getElementById("theme");

function getColor(name) {
  return getComputedStyle(root).getPropertyValue(`--${name}`).trim();
}

function getSeriesColor(index) {
  return getColor(`color${index % COLOR_COUNT}`);
}

function getMarkerColor(isFailure) {
  return getColor(isFailure ? "critical" : "warning");
}

function addAlpha(hexColor, alpha) {
  const channels = [1, 3, 5].map((offset) => parseInt(hexColor.slice(offset, offset + 2), 16));
  return `rgba(${channels},${alpha})`;
}

// Plotly interprets HTML tags, `$` (LaTeX) and `%` (templates) in text.
function escapeText(text) {
  return text.replace(/[&<>$%]/g, (character) => `&#${character.charCodeAt(0)};`);
}

// Returns one filled trace per color, because thousands of layout shapes would take seconds to draw.
function buildPhaseTraces(phaseIntervals) {
  const tracesByColor = new Map();
  for (const [start, end, epoch, phaseIndex] of phaseIntervals) {
    const color = phaseIndex === null ? getColor("idle") : getSeriesColor(phaseIndex);
    const fillcolor = addAlpha(color, epoch % 2 ? 0.17 : 0.08);
    if (!tracesByColor.has(fillcolor)) {
      tracesByColor.set(fillcolor, {
        x: [], y: [], fillcolor, fill: "toself", mode: "none", hoverinfo: "skip", showlegend: false,
      });
    }
    const trace = tracesByColor.get(fillcolor);
    trace.x.push(start, start, end, end);
    trace.y.push(0, 1, 1, 0);
  }
  return [...tracesByColor.values()];
}

function createAnnotation(properties) {
  return { yref: "paper", xanchor: "left", yanchor: "bottom", showarrow: false, ...properties };
}

function buildEpochLabels(phaseIntervals, [xMin, xMax]) {
  const labels = [];
  const axisLength = xMax - xMin;
  let previousEpoch = null;
  let nextFreeX = -Infinity;
  for (const [start, end, epoch] of phaseIntervals) {
    if (end < xMin || start > xMax || epoch === null || epoch === previousEpoch) continue;
    previousEpoch = epoch;
    const x = Math.max(start, xMin);
    if (x >= nextFreeX && x < xMax - axisLength * EPOCH_LABEL_WIDTH_FRACTION) {
      const font = { size: 10, color: getColor("muted") };
      labels.push(createAnnotation({ x, y: 1, yshift: 2, text: `epoch ${epoch}`, font }));
      nextFreeX = x + axisLength / MAX_EPOCH_LABELS;
    }
  }
  return labels;
}

function buildMarkerLabels(markers, [xMin, xMax]) {
  const visibleMarkers = markers.filter(({ x }) => x >= xMin && x <= xMax);
  return visibleMarkers.map(({ x, label, isFailure }, index) => createAnnotation({
    x,
    y: 1,
    yshift: 16 + 13 * (index % MARKER_LABEL_ROWS),
    xanchor: x > (xMin + xMax) / 2 ? "right" : "left",
    text: label,
    font: { size: 11, color: getMarkerColor(isFailure) },
  }));
}

function buildMarkerLine({ x, isFailure }) {
  const style = isFailure ? { width: 2, dash: "solid" } : { width: 1, dash: "dot" };
  const line = { color: getMarkerColor(isFailure), ...style };
  return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line };
}

function getAxisStyle() {
  return { gridcolor: getColor("border"), zeroline: false, tickfont: { size: 11, color: getColor("muted") } };
}

// Returns the layout that the charts of a group share. The first y axis is for the phase shading.
function buildBaseLayout(plotData, xRange, plotHeight, hasLegend) {
  return {
    height: plotHeight + TOP_MARGIN + BOTTOM_MARGIN,
    margin: { l: 48, r: hasLegend ? LEGEND_WIDTH : 8, t: TOP_MARGIN, b: BOTTOM_MARGIN, autoexpand: false },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    hovermode: "x",
    showlegend: hasLegend,
    font: { family: "system-ui, sans-serif", color: getColor("text") },
    xaxis: {
      ...getAxisStyle(),
      range: [...xRange],
      showgrid: false,
      anchor: "free",
      position: 0,
      hoverformat: ".5~r",
      title: { text: `${plotData.timeUnit} since the start of the run`, font: { size: 12, color: getColor("muted") } },
    },
    yaxis: { range: [0, 1], visible: false, fixedrange: true },
    annotations: [
      ...buildEpochLabels(plotData.phaseIntervals, xRange),
      ...buildMarkerLabels(plotData.markers, xRange),
    ],
    shapes: plotData.markers.map(buildMarkerLine),
  };
}

// Returns a value that the y axis must include, or undefined.
function getRequiredAxisValue({ unit, limit }) {
  if (unit === "%") return 100;
  return limit ? limit * LIMIT_HEADROOM : undefined;
}

// Adds the chart's y axis, legend, title and limit. `top` is a fraction of `plotHeight`.
function addChartLayout(layout, chart, axisNumber, top, plotHeight) {
  layout[`yaxis${axisNumber}`] = {
    ...getAxisStyle(),
    domain: [Math.max(0, top - PLOT_HEIGHT / plotHeight), top],
    anchor: "x",
    fixedrange: true,
    nticks: 4,
    zeroline: true,
    zerolinecolor: getColor("idle"),
    ticklabelstandoff: 4,
    rangemode: chart.unit ? "tozero" : "normal",
    exponentformat: "e",
    autorangeoptions: { include: getRequiredAxisValue(chart) },
  };
  layout[`legend${axisNumber}`] = {
    x: 1.01, y: top + 14 / plotHeight, yanchor: "top", maxheight: ROW_HEIGHT - 6, font: { size: 10 }, tracegroupgap: 0,
  };
  const subtitle = [chart.unit, chart.note].filter(Boolean).map(escapeText).join(" · ");
  const text = `<b>${escapeText(chart.title)}</b>  ${subtitle}`;
  layout.annotations.push(createAnnotation({ xref: "paper", x: 0, y: top, text, font: { size: 12 } }));
  if (chart.limit) {
    layout.shapes.push({
      type: "line", xref: "paper", x0: 0, x1: 1, yref: `y${axisNumber}`, y0: chart.limit, y1: chart.limit,
      line: { color: getColor("critical"), width: 1, dash: "dash" },
    });
  }
}

function buildChartTraces(chart, axisNumber) {
  return chart.lines.flatMap(({ name, x, y, band }, lineIndex) => {
    const color = getSeriesColor(lineIndex);
    const common = {
      x, yaxis: `y${axisNumber}`, legend: `legend${axisNumber}`, legendgroup: `${axisNumber} ${lineIndex}`,
    };
    // The band's upper edge fills down to the preceding trace, which is its lower edge.
    const bandTraces = band.map((edge, edgeIndex) => ({
      ...common,
      y: edge,
      mode: "lines",
      line: { width: 0 },
      fill: edgeIndex === 0 ? "none" : "tonexty",
      fillcolor: addAlpha(color, 0.3),
      showlegend: false,
      hoverinfo: "skip",
    }));
    const lineTrace = {
      ...common,
      y,
      name: escapeText(name),
      mode: x.length < MIN_POINTS_WITHOUT_MARKERS ? "lines+markers" : "lines",
      opacity: chart.lines.length > MAX_OPAQUE_LINES ? 0.6 : 1,
      line: { color, width: 1.4 },
      marker: { size: 4 },
      hovertemplate: `%{y} ${escapeText(chart.unit)}`,
    };
    return [...bandTraces, lineTrace];
  });
}

// Draws `charts` one above the other, as a single plot in `element`.
function drawChartGroup(element, charts, plotData, xRange) {
  const plotHeight = (charts.length - 1) * ROW_HEIGHT + TITLE_HEIGHT + PLOT_HEIGHT;
  const layout = buildBaseLayout(plotData, xRange, plotHeight, element.clientWidth > MIN_WIDTH_FOR_LEGEND);
  const traces = buildPhaseTraces(plotData.phaseIntervals);
  charts.forEach((chart, index) => {
    const axisNumber = index + 2;
    const top = 1 - (index * ROW_HEIGHT + TITLE_HEIGHT) / plotHeight;
    addChartLayout(layout, chart, axisNumber, top, plotHeight);
    traces.push(...buildChartTraces(chart, axisNumber));
  });
  return Plotly.react(element, traces, layout, { displayModeBar: false, doubleClick: false, showTips: false });
}

// A run's charts share one time axis, so zooming any of them redraws all.
async function initializeCharts(article) {
  const plotData = JSON.parse(article.querySelector("script").textContent);
  const elements = [...article.querySelectorAll(".charts")];
  const fullRange = [0, (plotData.duration || 1) * END_HEADROOM];
  let xRange = fullRange;

  function redrawCharts() {
    return Promise.all(
      elements.map((element, index) => drawChartGroup(element, plotData.groups[index], plotData, xRange)),
    );
  }

  function setRange(range) {
    xRange = range;
    redrawCharts();
  }

  addEventListener("resize", redrawCharts);
  themeButton.addEventListener("click", redrawCharts);
  await redrawCharts();
  for (const element of elements) {
    element.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) setRange([...element.layout.xaxis.range]);
    });
    element.on("plotly_doubleclick", () => setRange(fullRange));
  }
  article.dataset.drawn = performance.now();
}

root.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);
themeButton.addEventListener("click", () => root.classList.toggle("dark"));

// Each run is drawn only when it approaches the viewport, so that a page with many runs opens quickly.
const viewportObserver = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    viewportObserver.unobserve(target);
    initializeCharts(target);
  }
}, { rootMargin: "600px" });
document.querySelectorAll("article:not(.overview)").forEach((article) => viewportObserver.observe(article));
