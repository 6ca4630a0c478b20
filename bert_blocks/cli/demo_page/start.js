// This stands in the page itself, so that it runs even where no other script can be loaded.
if (location.protocol === "file:") {
  document.getElementById("opened-as-file").hidden = false;
} else {
  document.getElementById("status").textContent = "Loading the model…";
  import("./demo.js").catch(() => {
    document.getElementById("status").textContent = "";
    document.getElementById("cause").textContent = "demo.js or view.js could not be loaded.";
    document.getElementById("incomplete").hidden = false;
  });
}
