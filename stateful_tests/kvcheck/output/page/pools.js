// Draws the pools, the lines from full pages to their peers, and the mapping.

const MOST_STEADY_PAGES = 64;
const SHORTEST_FOLD = 3;
const STATE_CLASSES = { free: "free", held: "held", pending: "pending", "no owner": "unowned" };

// Every page that any step uses, so that cards stay in place from step to step.
function pagesToDraw(pool, history) {
  const own = pool.cards.map((card) => card.page);
  const all = new Set(history.flatMap((other) => other.cards.map((card) => card.page)));
  const inPool = [...all].filter((page) => page > 0 && page <= pool.pageCount);
  const steady = !pool.leftOut && all.size <= MOST_STEADY_PAGES;
  return [...new Set(steady ? [...inPool, ...own] : own)].sort((a, b) => a - b);
}

function freeCard(page) {
  return { page, state: "free", owners: [] };
}

function drawCard(card, toneOf, followed) {
  const [owner] = card.owners;
  const tone = owner && (owner.kind === "row" ? toneOf(owner.name) : `tone-${owner.kind}`);
  const peers = card.peers?.map((peer) => peer.page) ?? [];
  const peerless = card.peers && !peers.length && owner && owner.kind !== "copy";
  const node = element(
    `div.card.${STATE_CLASSES[card.state] ?? "faulty"}`,
    element("b.number", element("small", "page "), card.page),
    card.state !== "held" && element("span.state", card.state),
    card.owners.map(({ label }) => element("span.owner", label)),
    card.moreOwners && element("span.detail", `and ${card.moreOwners} more`),
    peers.length > 0 && element("span.detail.peers", `→ SWA ${peers.join(", ")}`),
    peerless && element("span.detail", "no peer"),
    card.why && element("span.expected", card.why),
  );
  if (tone) node.classList.add(tone);
  node.classList.toggle("peerless", Boolean(peerless));
  node.classList.toggle("followed", followed && !card.marked);
  node.dataset.page = card.page;
  return flagged(node, card);
}

// `history` is this pool in every frame.
function drawPool(pool, history, toneOf) {
  const cards = new Map(pool.cards.map((card) => [card.page, card]));
  const offenders = new Set(history.at(-1).cards.filter((c) => c.marked).map((c) => c.page));
  const nodes = [];
  const fill = (first, last) => {
    if (first > last) return;
    if (!pool.leftOut && last - first + 1 < SHORTEST_FOLD) {
      for (let page = first; page <= last; page++) nodes.push(drawCard(freeCard(page), toneOf, false));
    } else {
      const range = element("b.number", first === last ? first : `${first}–${last}`);
      const state = element("span.state", pool.leftOut ? "not drawn" : "all free");
      nodes.push(element("div.card.free.fold", range, state));
    }
  };
  let next = 1;
  for (const page of pagesToDraw(pool, history)) {
    fill(next, Math.min(page - 1, pool.pageCount));
    nodes.push(drawCard(cards.get(page) ?? freeCard(page), toneOf, offenders.has(page)));
    next = Math.max(next, page + 1);
  }
  fill(next, pool.pageCount);
  const name = pool.label === "full" ? "Full pool" : `${pool.label} pool`;
  const listed = pool.freeListLength.toLocaleString("en");
  const hint = `${counted(pool.pageCount, "page")}, ${listed} on the free list`;
  const node = element(
    "div.pool",
    element("h4", name, element("small", hint)),
    element("div.cards", nodes),
  );
  node.dataset.pool = pool.label;
  return node;
}

function drawPools(tier, history, toneOf) {
  const pools = tier.pools.map((pool, side) =>
    drawPool(pool, history.map((other) => other.pools[side]), toneOf),
  );
  const notes = tier.pools.map((pool) => leftOut(pool.leftOut, `${pool.label} page`, " in use"));
  if (pools.length === 1) return element("div.board", pools, notes);
  const wires = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  wires.setAttribute("aria-hidden", "true");
  const board = element("div.board", pools[0], wires, pools[1], notes);
  board.drawWires = () => drawWires(wires, pools, tier.pools[0].cards);
  return board;
}

// Only while each pool fits on one line. Otherwise the cards' own words have to do.
function drawWires(wires, pools, cards) {
  const lines = pools.map((pool) => [...pool.querySelectorAll(".card")]);
  const fits = lines.every((line) => line[0].offsetTop === line.at(-1).offsetTop);
  wires.parentNode.classList.toggle("wired", fits);
  wires.replaceChildren();
  if (!fits) return;
  const { left, height } = wires.getBoundingClientRect();
  const middle = (side, page) => {
    const box = lines[side].find((card) => card.dataset.page === `${page}`)?.getBoundingClientRect();
    return box && box.left + box.width / 2 - left;
  };
  for (const card of cards) {
    for (const peer of card.peers ?? []) {
      const [from, to] = [middle(0, card.page), middle(1, peer.page)];
      if (to === undefined) continue;
      const curve = `M${from} 0C${from} ${height * 0.6} ${to} ${height * 0.3} ${to} ${height - 1}`;
      const wire = document.createElementNS(wires.namespaceURI, "path");
      wires.append(withAttributes(wire, { d: `${curve}m-4 -6l4 6l4 -6` }));
      wire.classList.toggle("wrong", peer.marked);
    }
  }
}

function drawEntries({ page, cells, leftOut: hidden }) {
  const entries = cells.map((cell) => {
    const node = element(
      cell.peers === "0" ? "div.entry.zero" : "div.entry",
      element("span.slot", cell.slots),
      element("b.peer", cell.peers),
      cell.marked && element("span.expected", cell.expected),
    );
    return flagged(node, cell);
  });
  return element(
    "div.entries",
    element("span.detail", `page ${page}`),
    element("div.cells", entries),
    leftOut(hidden, "cell"),
  );
}

function drawMapping(mapping, title) {
  if (!mapping) return null;
  const usual = mapping.identity ? "maps to itself" : "maps to 0";
  if (!mapping.pages.length) return section("mapping", title, `every slot ${usual}`);
  const anyMarked = mapping.pages.some((page) => page.cells.some((cell) => cell.marked));
  const labels = ["full slot", "SWA slot", anyMarked && "expected"].filter(Boolean);
  return section(
    "mapping",
    title,
    mapping.leftOut ? "" : `every other slot ${usual}`,
    element(
      "div.line",
      element("div.labels.detail", labels.map((label) => element("div", label))),
      element("div.strip", mapping.pages.map(drawEntries)),
    ),
    leftOut(mapping.leftOut, "mapped page"),
  );
}
