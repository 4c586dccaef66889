// Marks the nodes that match the search. Enter goes to the next, and #find=text searches on loading.
const [find, count] = ["find", "count"].map((id) => document.getElementById(id));
const nodes = [...document.querySelectorAll(".node")].map((row) => [row, [...row.children].map((cell) => cell.textContent).join(" ").toLowerCase()]);
let found = [];
let shown = -1;

function next() {
  shown = (shown + 1) % Math.max(found.length, 1);
  found[shown]?.scrollIntoView({ block: "center" });
  count.textContent = find.value ? `${found.length ? shown + 1 : 0} of ${found.length}` : "";
}

function search() {
  const wanted = find.value.toLowerCase();
  found.forEach((row) => row.classList.remove("found"));
  found = nodes.filter(([, text]) => wanted && text.includes(wanted)).map(([row]) => row);
  found.forEach((row) => row.classList.add("found"));
  shown = -1;
  next();
}

find.addEventListener("input", search);
find.addEventListener("keydown", (event) => event.key === "Enter" && next());
find.value = new URLSearchParams(location.hash.slice(1)).get("find") ?? "";
search();
