// One gesture does one thing. A quick write has ended before the second half of a double click arrives.
function swallow(event) {
  event.preventDefault();
  event.stopPropagation();
}

export function ignoreRepeats() {
  addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && swallow(event), true);
  addEventListener(
    "keydown",
    (event) => {
      const breaksLine = event.target.isContentEditable && !event.ctrlKey && !event.metaKey;
      if (event.repeat && event.key === "Enter" && !breaksLine) swallow(event);
    },
    true,
  );
}
