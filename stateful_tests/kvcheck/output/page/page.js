// The list of findings, the chosen one, and stepping through it.

const DIFFERENCES_AT_FIRST = 4;
const contents = JSON.parse(document.getElementById("contents").textContent);
const view = { index: 0, step: 0 };
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const chosen = () => contents.findings[view.index];
const firstListed = (finding) => finding.stepCount - finding.steps.length + 1;
const firstStep = (finding) => (firstListed(finding) === 1 ? 0 : firstListed(finding));

function badge(category) {
  return element(`span.badge.${category}`, category);
}

function drawFindingList() {
  const items = contents.findings.map((finding, index) => {
    const shape = `${finding.variant} · P=${finding.pageSize} · ${counted(finding.stepCount, "step")}`;
    return button(
      "button",
      () => showFinding(index),
      element("b", finding.property),
      element("span", finding.operation, element("span.detail", ["", ...finding.situation].join(", "))),
      element("span.shape", element("span.detail", shape), badge(finding.category)),
    );
  });
  return withAttributes(element("nav", items), { "aria-label": "Findings" });
}

function drawDifferences({ differences, differenceCount }) {
  const draw = (rows) => table("table.differences", ["", "expected", "actual"], rows);
  if (differenceCount <= DIFFERENCES_AT_FIRST) return draw(differences);
  const short = draw(differences.slice(0, DIFFERENCES_AT_FIRST));
  const expand = () => {
    const hidden = leftOut(differenceCount - differences.length, "difference");
    short.replaceWith(element("div", draw(differences), hidden));
    more.remove();
  };
  const more = button("button.link", expand, `and ${differenceCount - DIFFERENCES_AT_FIRST} more`);
  return [short, more];
}

function drawVerdict(finding) {
  const facts = [`${finding.layer} layer`, finding.variant, `page size ${finding.pageSize}`];
  const where = [element("code", finding.operation), finding.situation.map((fact) => `, ${fact}`)];
  return element(
    "div.verdict",
    element("p.what", badge(finding.category), element("code", finding.property), " in ", where),
    element("h2", finding.sentence),
    element("p.facts", [...facts, ...finding.facts].join(" · ")),
    drawDifferences(finding),
  );
}

function drawSteps(finding) {
  const item = (step, text) => {
    const fails = step === finding.stepCount;
    const node = button(
      fails ? "button.step.fails" : "button.step",
      () => showStep(step),
      element("span.number", step || ""),
      element("code", text),
      fails && element("span.flag", "✕"),
    );
    node.dataset.step = step;
    return node;
  };
  const move = (name, label, by) =>
    button(`button.move.${name}`, () => showStep(view.step + by), label);
  return element(
    "div.stepper",
    section(
      "steps",
      "Steps",
      "← → keys",
      element("div.moves", move("back", "‹ Back", -1), move("next", "Next ›", 1)),
      leftOut(firstListed(finding) - 1, "earlier step"),
      element(
        "div.list",
        firstStep(finding) === 0 && item(0, "(start)"),
        finding.steps.map((text, index) => item(firstListed(finding) + index, text)),
      ),
    ),
    element("div.changes"),
  );
}

function drawText(finding) {
  const text = element("pre", finding.text);
  const copy = button("button.copy", async () => {
    getSelection().selectAllChildren(text);
    try {
      await navigator.clipboard.writeText(finding.text);
      copy.textContent = "Copied";
    } catch {
      copy.textContent = "Selected: press Ctrl-C"; // Some viewers withhold the clipboard.
    }
  }, "Copy");
  return element("section.text", element("h3", "As text", copy), text);
}

function drawChanges({ listed, more }) {
  const items = listed.map(([subject, was, now]) =>
    element("li", element("span.subject", subject), " ", element("span", `${was} → `, element("b", now))),
  );
  return section(
    "changed-list",
    "What this step changed",
    "",
    items.length ? element("ul", items) : element("p.note", "Nothing that a snapshot shows."),
    more && element("p.note", `Left out: the changes after the first ${items.length}.`),
  );
}

// Why the picture is not what the reader may expect.
function remark(finding, frame, isMarked) {
  const last = finding.frames.at(-1);
  if (!frame) {
    const lost = finding.problem && (!last || view.step > last.step);
    return lost ? finding.problem : "This step's picture is left out, to keep the page small.";
  }
  if (frame.step !== view.step) return `${finding.problem} This is the state before it.`;
  if (view.step < finding.stepCount) return "";
  if (finding.problem || isMarked) return finding.problem;
  if (finding.category === "sync") return "A sync has no offending page. The table says where the host waited.";
  if (finding.category === "waste") return "Waste has no offending page. The table says what was needless.";
  const said =
    finding.category === "crash"
      ? "This is the state as the exception left it."
      : "The fault is in the table above, which names no page of this picture.";
  // The oracle knows an allocator's owners, and it stopped part of the way through the step.
  return finding.frames.at(-1)?.tiers[0].prefixes ? said : `${said} Runs and owners may be those before this step.`;
}

function showStep(wanted) {
  const finding = chosen();
  const step = (view.step = Math.max(firstStep(finding), Math.min(wanted, finding.stepCount)));
  const exact = finding.frames.find((frame) => frame.step === step);
  const frame = exact ?? finding.frames.find((other) => other.step === step - 1);
  const picture = element(exact ? "div" : "div.earlier", frame && drawFrame(frame, finding));
  const said = remark(finding, frame, picture.querySelector(".marked") !== null);
  const command = finding.steps[step - firstListed(finding)];
  const caption = element(
    step === finding.stepCount ? "h3.caption.fails" : "h3.caption",
    step ? `${exact ? "After step" : "Step"} ${step} of ${finding.stepCount}` : "Before step 1",
    step > 0 && element("code", command),
    frame?.inGroup && element("span.badge", "group open"),
    step === finding.stepCount && element("span.flag", "✕ found here"),
  );
  const parts = [caption, said && element("p.remark", said), picture, frame && drawLegend()];
  one(".picture").replaceChildren(...parts.filter(Boolean));
  one(".changes").replaceChildren(...(exact && step ? [drawChanges(exact.changes)] : []));
  one(".back").disabled = step === firstStep(finding);
  one(".next").disabled = step === finding.stepCount;
  markCurrent(all(".step"), step - firstStep(finding));
  drawAllWires();
}

// Scrolls the list, and not the window, to keep the current item in view.
function markCurrent(items, index) {
  items.forEach((item, at) => item.setAttribute("aria-current", at === index));
  const item = items[index];
  if (!item) return;
  const list = item.parentNode;
  const lowest = item.offsetTop + item.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(item.offsetTop, Math.max(list.scrollTop, lowest));
}

function drawAllWires() {
  for (const board of all(".board")) board.drawWires?.();
}

function showFinding(index) {
  view.index = index;
  const finding = chosen();
  one("main").replaceChildren(
    drawVerdict(finding),
    element("div.walk", drawSteps(finding), element("div.picture")),
    drawText(finding),
  );
  markCurrent(all("nav button"), index);
  showStep(finding.stepCount);
  scrollTo(0, 0);
}

function onKey(event) {
  const step = { ArrowLeft: view.step - 1, ArrowRight: view.step + 1 }[event.key];
  if (step === undefined || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  showStep(step);
}

function drawChangedLines({ count, missed }) {
  if (!missed) return element("p.changed-lines", count);
  return element("details.changed-lines", element("summary", count), element("pre", missed));
}

function start() {
  const count = contents.findings.length;
  const header = element(
    "header",
    element("h1", "kvcheck"),
    element("code.target", contents.target),
    element("b", contents.outcome),
    element("span.detail", `on ${contents.facts.join(" · ")}`),
    contents.warning && element("p.remark", contents.warning),
    contents.changes && drawChangedLines(contents.changes),
  );
  const outcome = contents.warning
    ? element("h2", `${contents.outcome}, but the check is incomplete`)
    : element("h2.clean", `✓ ${contents.outcome}`);
  const nothing = count === 0 && element("div.verdict.empty", outcome);
  const layout = element("div.layout", count > 1 && drawFindingList(), element("main", nothing));
  one("#fallback").replaceWith(header, layout);
  if (count === 0) return;
  showFinding(0);
  addEventListener("keydown", onKey);
  addEventListener("resize", drawAllWires);
}

start();
