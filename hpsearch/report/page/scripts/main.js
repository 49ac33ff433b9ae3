// Brings each part of the page to life. The files of this folder are joined into one module, which calls start().

function start() {
  document.querySelectorAll("button.copy").forEach(makeCopyButton);
  document.querySelectorAll("table.sortable").forEach(makeSortable);
  for (const part of document.querySelectorAll(".part[data-kind]")) {
    const data = JSON.parse(part.querySelector("script[type='application/json']").textContent);
    const slot = (name) => part.querySelector(`[data-slot="${name}"]`);
    (part.dataset.kind === "search" ? showSearch : showComparison)(data, slot);
  }
}

function showSearch(data, slot) {
  const search = new Search(data);
  const views = [showFilters, showTable, showSpeedPlot, showChosen, showTimeline, showPair];
  if (data.trade_off) views.push(showTradeOff);
  if (data.trials.length) views.push(showTrials, showAccuracy);
  for (const show of views) show(search, slot);
}
