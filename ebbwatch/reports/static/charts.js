function drawCharts(root) {
  for (const element of root.querySelectorAll(".chart[data-figure]")) {
    if (element.drawn === element.dataset.figure) continue;
    element.drawn = element.dataset.figure;
    const figure = JSON.parse(element.drawn);
    figure.layout.uirevision = 1; // a zoom outlasts an update
    if (matchMedia("(pointer: coarse)").matches) figure.layout.dragmode = false; // a finger scrolls the page
    Plotly.react(element, figure.data, figure.layout, { responsive: true, displayModeBar: false });
  }
}

drawCharts(document);
