import { byId, element, formatBytes, getJson, request } from "./common.js";

const dialog = byId("versions");
let shown = "";

const routeOf = (name) => `v1/adapters/${encodeURIComponent(name)}`;

async function change(action, body) {
  try {
    await request(`${routeOf(shown)}/${action}`, { method: "POST", body: JSON.stringify(body) });
    await showVersions(shown);
    document.dispatchEvent(new Event("adapters-changed"));
  } catch (error) {
    byId("versions-error").textContent = error.message;
  }
}

function versionRow(version, admin) {
  const share = `${Number((100 * version.traffic).toPrecision(3))}%`;
  const promote = element("button", "", "Promote");
  promote.hidden = !admin || version.traffic === 1;
  promote.addEventListener("click", () => change("traffic", { weights: { [version.version]: 1 } }));
  return element(
    "tr",
    "",
    element("td", "", `${version.version} `, element("code", "muted", version.fingerprint.slice(0, 7))),
    element("td", "", version.traffic > 0 ? element("span", "pill good", share) : "–"),
    element("td", "", new Date(1000 * version.created).toLocaleString()),
    element("td", "", formatBytes(version.bytes)),
    element("td", "where", version.note),
    element("td", "", promote),
  );
}

export async function showVersions(name) {
  let rows = [];
  let problem = "";
  let admin = false;
  try {
    const [history, caller] = await Promise.all([getJson(routeOf(name)), getJson("v1/tenant")]);
    admin = caller.admin;
    rows = history.versions.reverse().map((version) => versionRow(version, admin));
  } catch (error) {
    problem = error.message;
  }
  shown = name;
  byId("versions-name").textContent = name;
  byId("versions-error").textContent = problem;
  byId("version-rows").replaceChildren(...rows);
  byId("roll-back").hidden = !admin;
  if (!dialog.open) dialog.showModal();
}

byId("roll-back").addEventListener("click", () => change("rollback", {}));
byId("close-versions").addEventListener("click", () => dialog.close());
