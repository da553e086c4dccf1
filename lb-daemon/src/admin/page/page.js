// Draws the status document. Elements are updated in place, so focus and selection survive a
// refresh, and all of the daemon's text goes in through textContent.

const REFRESH_MS = 2000;
const GRAPH_POINTS = 60;
const ROWS_AT_FIRST = 25;
const SERVICES_AT_FIRST = 40;
const MOST_ITEMS = 100;

/**
 * One line of a list in the side column.
 * @typedef {{name: string, value: string, detail?: string, tone?: string}} Item
 */

/** @type {Api.Status | undefined} */
let latest;
let token = "";
let paused = false;
let serviceLimit = SERVICES_AT_FIRST;
let lastRequest = 0;
/** Services that show all their backends. @type {Set<string>} */
const expanded = new Set();
/** @type {Map<string, {total: number, at: number, points: number[]}>} */
let series = new Map();
/** The services that only hold nodes for others, by name. @type {Map<string, {total: number, users: number}>} */
let nodeSets = new Map();

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {string} id */
const input = (id) => /** @type {HTMLInputElement} */ (byId(id));
/** @type {(parent: Element, name: string) => HTMLElement} */
const part = (parent, name) => /** @type {HTMLElement} */ (parent.querySelector(`[data-part="${name}"]`));
/** @type {<T>(items: T[], read: (item: T) => number) => number} */
const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);
/** @param {Api.ServiceStatus} service */
const occupied = (service) => service.backends.filter((backend) => !backend.vacant);
/** Its own backends, or those of its node set. @param {Api.ServiceStatus} service */
const backendCount = (service) => nodeSets.get(service.shares_backends ?? "")?.total ?? occupied(service).length;
/** @param {Api.ServiceStatus} service */
const isServing = (service) => service.up >= Math.max(1, service.min_backends);
/** @param {Api.BackendStatus} backend */
const bitsOf = (backend) => 8 * (backend.bytes_in + backend.bytes_out);

const plain = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
/** @param {number} value */
const count = (value) => (value < 100000 ? plain.format(value < 100 ? value : Math.round(value)) : compact.format(value));
/** @type {(value: number, noun: string) => string} */
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @type {(bits: number) => [string, string]} */
function bitRate(bits) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(1, bits)) / 3));
  return [count(bits / 1000 ** power), `${["", "k", "M", "G"][power]}bit/s`];
}

/** @param {number} seconds */
function age(seconds) {
  if (seconds < 60) return `${seconds}s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m`;
  if (seconds < 86400) return `${Math.floor(seconds / 3600)}h ${Math.floor((seconds % 3600) / 60)}m`;
  return `${Math.floor(seconds / 86400)}d ${Math.floor((seconds % 86400) / 3600)}h`;
}

/** @type {(address: string, port: string | number | null) => string} */
function endpoint(address, port) {
  if (!port) return address;
  return address.includes(":") ? `[${address}]:${port}` : `${address}:${port}`;
}

/** @param {string} state */
function toneOf(state) {
  if (["up", "present", "master", "established", "synced", "native"].includes(state)) return "good";
  if (["down", "fault", "detached"].includes(state)) return "bad";
  return ["backup", "disabled", "tc"].includes(state) ? "plain" : "notice";
}

/** @type {(element: Element, text: string) => void} */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @type {(parent: Element, texts: Record<string, string>) => void} */
function fill(parent, texts) {
  for (const [name, text] of Object.entries(texts)) setText(part(parent, name), text);
}

/** Shows `text`, or hides the element when there is none. @type {(element: HTMLElement, text: string) => void} */
function offer(element, text) {
  setText(element, text);
  element.hidden = !text;
}

/**
 * Makes `parent` hold one copy of a template for each item, reusing the copy that has its key.
 * @template T
 * @param {Element} parent
 * @param {string} template
 * @param {T[]} items
 * @param {(item: T, index: number) => string} keyOf
 * @param {(element: HTMLElement, item: T) => void} draw
 */
function reconcile(parent, template, items, keyOf, draw) {
  const keys = new Set(items.map(keyOf));
  const children = /** @type {HTMLElement[]} */ ([...parent.children]);
  const existing = new Map(children.map((child) => [child.dataset.key, child]));
  children.filter((child) => !keys.has(child.dataset.key ?? "")).forEach((child) => child.remove());
  const model = /** @type {HTMLTemplateElement} */ (byId(template)).content.children[0];
  let next = parent.firstElementChild;
  items.forEach((item, index) => {
    const key = keyOf(item, index);
    const element = existing.get(key) ?? /** @type {HTMLElement} */ (model.cloneNode(true));
    element.dataset.key = key;
    draw(element, item);
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  });
}

/** No other service can have port 0. @param {Api.Status} status */
function findNodeSets(status) {
  nodeSets = new Map(status.services.filter((service) => service.port === "0").map((set) => [set.name, { total: set.backends.length, users: 0 }]));
  for (const service of status.services) {
    const set = nodeSets.get(service.shares_backends ?? "");
    if (set) set.users += 1;
  }
}

/** Adds a point to every graph. Series that are no longer in the status are forgotten. @param {Api.Status} status */
function record(status) {
  const at = performance.now() / 1000;
  const before = series;
  series = new Map();
  /** @type {(key: string, total: number, isCounter: boolean) => void} */
  const add = (key, total, isCounter) => {
    const old = before.get(key);
    const points = old?.points.slice(1 - GRAPH_POINTS) ?? [];
    if (!isCounter) points.push(total);
    else if (old) points.push(Math.max(0, total - old.total) / (at - old.at));
    series.set(key, { total, at, points });
  };
  const owners = status.services.filter((service) => !service.shares_backends);
  const backends = owners.flatMap(occupied);
  add("up", sum(owners, (service) => service.up), false);
  add("open", sum(backends, (backend) => backend.flows), false);
  add("table", status.flow_table.entries, false);
  add("new", sum(backends, (backend) => backend.connections), true);
  add("bits", sum(backends, bitsOf), true);
  add("drops", sum(Object.values(status.drops), Number), true);
  for (const service of owners) {
    add(`${service.name}\n`, sum(service.backends, bitsOf), true);
    for (const backend of occupied(service)) add(`${service.name}\n${backend.name}`, bitsOf(backend), true);
  }
}

/** @param {string} key */
const now = (key) => series.get(key)?.points.at(-1) ?? 0;

/** Draws into the first graph inside `parent`. @type {(parent: Element, key: string) => void} */
function drawGraph(parent, key) {
  const recorded = series.get(key)?.points ?? [];
  const points = recorded.length > 1 ? recorded : [now(key), now(key)];
  const top = Math.max(...points) || 1;
  const steps = points.map((value, index) => `${((100 * index) / (points.length - 1)).toFixed(1)} ${(24 - (23 * value) / top).toFixed(1)}`);
  parent.querySelector(".line")?.setAttribute("d", `M${steps.join("L")}`);
  parent.querySelector(".area")?.setAttribute("d", `M0 24L${steps.join("L")}L100 24z`);
}

/** @type {(status: Api.Status) => [string, string]} */
function verdict(status) {
  const failing = status.services.filter((service) => !isServing(service)).length;
  const unapplied = status.services.filter((service) => service.error).length;
  const down = status.services.flatMap(occupied).filter((backend) => backend.state === "down").length;
  const peers = peerItems(status).filter((item) => item.tone !== "good" && item.tone !== "plain" && item.value !== "generic");
  if (failing) return [`${counted(failing, "service")} short of backends`, "bad"];
  if (unapplied) return [`${counted(unapplied, "service")} with an error`, "bad"];
  if (status.problems.length) return [counted(status.problems.length, "problem"), "bad"];
  if (status.warnings.length) return [counted(status.warnings.length, "warning"), "notice"];
  if (peers.length) return [`${peers[0].name} needs attention`, "notice"];
  if (status.kubernetes?.pending) return [`${counted(status.kubernetes.pending, "Service")} pending`, "notice"];
  if (status.kubernetes?.warnings.length) return [`${counted(status.kubernetes.warnings.length, "warning")} about Services`, "notice"];
  if (down) return [`${counted(down, "backend")} down`, "notice"];
  return status.services.length ? ["All services up", "good"] : ["No services", "plain"];
}

/** @param {Api.Status} status */
function drawSummary(status) {
  const [text, tone] = verdict(status);
  setText(byId("verdict"), text);
  byId("verdict").dataset.tone = tone;
  document.title = `${text} · Fairlead`;
  setText(byId("about"), `Version ${status.version} · running for ${age(status.uptime_seconds)}`);
  const notices = [...status.problems, ...status.warnings.map((warning) => `Warning: ${warning}`)];
  reconcile(byId("problems"), "problem", notices, (_, index) => String(index), setText);
  const tiles = [
    ["up", "Backends up", count(now("up")), `of ${count(status.services.flatMap(occupied).length)}`],
    ["open", "Open connections", count(now("open")), ""],
    ["new", "New connections", count(now("new")), "a second"],
    ["bits", "Traffic", ...bitRate(now("bits"))],
    ["drops", "Dropped packets", count(now("drops")), "a second"],
    ["table", "Flow table", count(now("table")), `of ${count(status.flow_table.capacity)}`],
  ];
  reconcile(byId("tiles"), "tile", tiles, ([key]) => key, (tile, [key, label, value, detail]) => {
    fill(tile, { label, value, detail });
    drawGraph(tile, key);
  });
}

const filterText = () => input("filter").value.trim().toLowerCase();

/** @param {Api.Status} status */
function drawServices(status) {
  const wanted = filterText();
  const troubled = input("troubled").checked;
  /** @param {(string | null)[]} texts */
  const matches = (texts) => texts.some((text) => text?.toLowerCase().includes(wanted));
  const found = status.services.flatMap((service) => {
    const whole = matches([service.name, service.port, ...service.vips]);
    const backends = service.backends
      .filter((backend) => !backend.vacant || backend.overrides.length || (wanted && !whole))
      .filter((backend) => whole || matches([backend.name, backend.address, backend.state, backend.reason]))
      .filter((backend) => !troubled || backend.state !== "up");
    return backends.length || (whole && !(troubled && isServing(service) && !service.error)) ? [{ service, backends }] : [];
  });
  const shown = worstFirst(found, serviceLimit, ({ service }) => Boolean(service.error) || service.up < Math.max(1, occupied(service).length));
  reconcile(byId("services"), "service", shown, ({ service }) => service.name, (card, { service, backends }) => {
    drawService(card, service, backends);
  });
  const none = status.services.length ? "Nothing matches." : status.kubernetes ? "No Service has an address yet." : "The configuration has no services.";
  offer(byId("nothing"), found.length ? "" : none);
  offer(byId("more-services"), found.length > shown.length ? `Show more of the ${count(found.length)} services` : "");
}

/**
 * At most `limit` items in their own order, leaving out healthy ones before any in trouble.
 * @type {<T>(items: T[], limit: number, inTrouble: (item: T) => boolean) => T[]}
 */
function worstFirst(items, limit, inTrouble) {
  const kept = new Set([...new Set([...items.filter(inTrouble), ...items])].slice(0, limit));
  return items.filter((item) => kept.has(item));
}

/** @type {(card: HTMLElement, service: Api.ServiceStatus, backends: Api.BackendStatus[]) => void} */
function drawService(card, service, backends) {
  const total = backendCount(service);
  const vacant = service.backends.length - occupied(service).length;
  const [shares, set] = [service.shares_backends, nodeSets.get(service.name)];
  const notes = [
    shares ? `Uses the backends of ${shares}, where its traffic is counted` : service.backends.length ? "" : "No backends",
    service.refused ? `${counted(service.refused, "connection")} refused` : "",
    service.denied ? `${counted(service.denied, "packet")} denied by the allow list` : "",
    service.removed.length ? `Removed at run time: ${service.removed.join(", ")}` : "",
    vacant ? `${count(vacant)} of its subnets' addresses never answered` : "",
  ].filter(Boolean);
  const header = service.send_proxy ? [`PROXY ${service.send_proxy}`] : [];
  const [first, ...others] = service.server_names ?? [];
  const names = first ? [others.length ? `${first} and ${count(others.length)} more` : first] : [];
  fill(card, {
    name: service.name,
    health: `${count(service.up)} of ${count(total)} up${service.min_backends > 1 ? `, needs ${service.min_backends}` : ""}`,
    where: set ? `shared by ${counted(set.users, "service")}` : service.vips.map((vip) => endpoint(vip, service.port)).join("  "),
    how: ["", service.protocol, service.forward, ...header, service.balance, ...names].join(" · ").trim(),
    rate: bitRate(now(`${service.name}\n`)).join(" "),
    open: `${count(sum(service.backends, (backend) => backend.flows))} open`,
    note: notes.join(" · "),
  });
  card.classList.toggle("shares", Boolean(shares));
  offer(part(card, "error"), service.error ? `The last change is not in effect: ${service.error}` : "");
  part(card, "health").dataset.tone = isServing(service) ? (service.up < total ? "notice" : "good") : "bad";
  drawGraph(card, `${service.name}\n`);

  const all = expanded.has(service.name);
  const more = part(card, "more");
  offer(more, backends.length <= ROWS_AT_FIRST ? "" : all ? "Show fewer" : `Show all ${count(backends.length)}`);
  more.onclick = () => {
    if (!expanded.delete(service.name)) expanded.add(service.name);
    draw();
  };
  part(card, "footer").hidden = more.hidden && !notes.length;
  part(card, "table").hidden = !backends.length;
  const rows = worstFirst(backends, all ? Infinity : ROWS_AT_FIRST, (backend) => backend.state !== "up");
  reconcile(part(card, "rows"), "backend", rows, (backend) => backend.name, (row, backend) => drawBackend(row, service, backend));
}

/** @type {(row: HTMLElement, service: Api.ServiceStatus, backend: Api.BackendStatus) => void} */
function drawBackend(row, service, backend) {
  const address = backend.address === null ? "" : endpoint(backend.address, backend.port);
  const resting = backend.overrides.some((change) => change === "drain" || change === "disable");
  const action = resting ? "Enable" : "Drain";
  fill(row, {
    name: backend.name,
    address: address === backend.name ? "" : address,
    state: backend.state,
    since: age(backend.state_seconds),
    marks: [...(backend.backup ? ["backup"] : []), ...backend.overrides].join(", "),
    reason: backend.reason,
    weight: backend.effective_weight === backend.weight ? `${backend.weight}` : `${backend.effective_weight}/${backend.weight}`,
    open: count(backend.flows) + (backend.maxconn === null ? "" : `/${count(backend.maxconn)}`),
    total: count(backend.connections),
    action,
  });
  row.dataset.tone = part(row, "state").dataset.tone = toneOf(backend.state);
  drawGraph(row, `${service.name}\n${backend.name}`);
  part(row, "action").ariaLabel = `${action} ${backend.name} in ${service.name}`;
  part(row, "action").onclick = () => void change(service, backend, action.toLowerCase());
}

/** @type {(status: Api.Status) => Item[]} */
function peerItems(status) {
  /** @type {(name: string, value: string, details: string[]) => Item} */
  const item = (name, value, details) => ({ name, value, detail: details.filter(Boolean).join(" · "), tone: toneOf(value) });
  return [
    ...status.interfaces.map((link) => item(link.name, link.up ? link.xdp : "down", [link.reason ?? `XDP ${link.xdp}`, `MTU ${link.mtu}`])),
    ...status.vrrp.map((group) => {
      const clash = group.clashes.length ? `this id is also used by ${group.clashes.join(", ")}` : "";
      const tracks = (group.failing_tracks ?? []).map(({ reason, output }) => (output ? `${reason}: ${output}` : reason));
      const line = item(`VRRP ${group.id} on ${group.interface}`, group.state, [group.reason, `priority ${group.priority}`, clash, ...tracks]);
      return (clash || tracks.length) && line.tone !== "bad" ? { ...line, tone: "notice" } : line;
    }),
    ...status.bgp.map((peer) =>
      item(`BGP ${peer.address}`, peer.state, [peer.reason, peer.bfd ? `BFD ${peer.bfd}` : "", `${counted(peer.announced.length, "VIP")} announced`]),
    ),
    ...(status.kubernetes ? [status.kubernetes] : []).map(({ state, reason, assigns_addresses }) => {
      const line = item("Kubernetes API", state, [reason, assigns_addresses ? "this balancer assigns addresses" : ""]);
      return reason ? { ...line, tone: "notice" } : line;
    }),
    ...status.sync.map((peer) => item(`Sync ${peer.address}`, peer.state, [peer.reason])),
    ...(status.dns ? [status.dns] : []).flatMap(({ domain, queries, upstreams }) => [
      item(`DNS ${domain}`, "up", Object.entries(queries).map(([result, total]) => (total ? `${count(total)} ${result}` : ""))),
      ...upstreams.map(({ address, state, reason }) => {
        const line = item(`DNS upstream ${address}`, state, [reason]);
        return state === "unknown" ? { ...line, tone: "plain" } : line;
      }),
    ]),
  ];
}

/** A cluster can have thousands of VIPs and warnings, so the filter narrows a long list. @type {(items: Item[]) => Item[]} */
function shortened(items) {
  if (items.length <= MOST_ITEMS) return items;
  const wanted = filterText();
  const found = items.filter((item) => `${item.name} ${item.value} ${item.detail}`.toLowerCase().includes(wanted));
  const shown = worstFirst(found, MOST_ITEMS, (item) => item.tone !== "good");
  return [...shown, { name: `${count(items.length - shown.length)} more`, value: "", detail: "The filter searches this list too." }];
}

/** @type {(cluster: Api.KubernetesStatus) => Item[]} */
function clusterItems({ services, pending, nodes, pools, warnings }) {
  return [
    { name: "Services", value: count(services), detail: pending ? `${count(pending)} pending, with no address` : "", tone: pending ? "notice" : "plain" },
    { name: "Nodes", value: count(nodes) },
    ...pools.map(({ name, used, size }) => ({ name: `Pool ${name}`, value: `${count(used)} of ${count(size)} used`, tone: used < size ? "plain" : "notice" })),
    ...shortened(warnings.map(({ service, reason, message }) => ({ name: service, value: reason, detail: message, tone: "notice" }))),
  ];
}

/** @type {(id: string, items: Item[], areStates: boolean) => void} */
function drawList(id, items, areStates) {
  reconcile(byId(id), "item", items, (_, index) => String(index), (line, { name, value, detail = "", tone = "plain" }) => {
    fill(line, { name, value, detail });
    line.dataset.tone = tone;
    if (areStates) Object.assign(part(line, "value"), { className: "state" }).dataset.tone = tone;
  });
}

/** @param {Api.Status} status */
function drawSide(status) {
  const vips = status.vips.map((vip) => {
    const value = vip.present ? "present" : "absent";
    return { name: vip.address, value, detail: vip.reason || vip.placement, tone: toneOf(value) };
  });
  const drops = Object.entries(status.drops).filter(([, total]) => total > 0).sort((a, b) => b[1] - a[1]);
  const events = status.events.toReversed().map((event) => ({
    name: event.message,
    value: new Date(event.time * 1000).toLocaleString("en-GB", {
      timeStyle: "medium",
      dateStyle: Date.now() / 1000 - event.time > 43200 ? "short" : undefined,
    }),
    tone: { warn: "notice", error: "bad" }[event.level],
  }));
  byId("cluster").hidden = !status.kubernetes;
  drawList("kubernetes", status.kubernetes ? clusterItems(status.kubernetes) : [], false);
  drawList("vips", shortened(vips), true);
  drawList("peers", peerItems(status), true);
  drawList("drops", drops.map(([name, total]) => ({ name, value: count(total) })), false);
  drawList("events", events, false);
}

function draw() {
  if (!latest) return;
  drawSummary(latest);
  drawServices(latest);
  drawSide(latest);
}

/** @type {(method: string, path: string) => Promise<unknown>} */
async function call(method, path) {
  const headers = token ? { Authorization: `Bearer ${token}` } : undefined;
  const response = await fetch(`/api/v1/${path}`, { method, headers, signal: AbortSignal.timeout(15000) });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

/** @param {unknown} error */
const messageOf = (error) => (error instanceof Error ? error.message : String(error));

async function refresh() {
  const request = ++lastRequest;
  let fault = "";
  try {
    const [status, access] = /** @type {[Api.Status, Api.Access]} */ (await Promise.all([call("GET", "status"), call("GET", "access")]));
    if (request !== lastRequest) return;
    document.body.classList.toggle("may-change", access.may_change);
    byId("unlock").hidden = access.may_change || !access.takes_token;
    latest = status;
    findNodeSets(status);
    record(status);
    draw();
  } catch (error) {
    fault = `The daemon does not answer (${messageOf(error)}), so what follows is out of date. Still trying.`;
    setText(byId("verdict"), "No answer");
    byId("verdict").dataset.tone = "bad";
    document.title = "No answer · Fairlead";
  }
  offer(byId("offline"), fault);
  document.body.classList.toggle("stale", Boolean(fault));
}

/** @type {(service: Api.ServiceStatus, backend: Api.BackendStatus, action: string) => Promise<void>} */
async function change(service, backend, action) {
  const isLast = action === "drain" && backend.state === "up" && service.up === 1;
  if (isLast && !confirm(`${backend.name} is the last backend up in ${service.name}. Drain it, and refuse new connections?`)) return;
  try {
    await call("POST", `services/${encodeURIComponent(service.name)}/backends/${encodeURIComponent(backend.name)}/${action}`);
    offer(byId("refusal"), "");
  } catch (error) {
    offer(byId("refusal"), `Could not ${action} ${backend.name}: ${messageOf(error)}`);
    byId("refusal").scrollIntoView({ block: "nearest" });
  }
  await refresh();
}

/** @param {Event} event */
async function unlock(event) {
  event.preventDefault();
  token = input("token").value.trim();
  input("token").value = "";
  const access = /** @type {Api.Access | undefined} */ (await call("GET", "access").catch(() => undefined));
  if (!access?.may_change) token = "";
  offer(byId("refusal"), token ? "" : "That is not the token.");
  await refresh();
}

function switchTheme() {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
  localStorage.setItem("theme", root.theme);
}

async function keepRefreshing() {
  const began = performance.now();
  if (!paused && (!document.hidden || !latest)) await refresh();
  // A large cluster's status is megabytes, which must not keep the daemon or the browser busy.
  setTimeout(keepRefreshing, Math.min(5 * REFRESH_MS, Math.max(REFRESH_MS, 4 * (performance.now() - began))));
}

byId("filter").addEventListener("input", draw);
byId("troubled").addEventListener("change", draw);
byId("unlock").addEventListener("submit", unlock);
byId("theme").addEventListener("click", switchTheme);
byId("pause").addEventListener("click", () => {
  paused = !paused;
  byId("pause").ariaPressed = String(paused);
});
byId("more-services").addEventListener("click", () => {
  serviceLimit *= 2;
  draw();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    byId("filter").focus();
  }
});
void keepRefreshing();
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
