// Colours each token by its advantage at the slider's lambda, and shows the chosen token's figures.
const slider = document.getElementById("lam");
const responses = [...document.querySelectorAll("[data-advantages]")].map((cell) => ({
  cell,
  scale: Number(cell.dataset.scale),
  advantages: JSON.parse(cell.dataset.advantages),
  tokens: [...cell.querySelectorAll(".token")],
}));
let chosen = null;

// A touch screen shows no titles.
function describe() {
  if (chosen) document.getElementById("figures").textContent = `${chosen.textContent}: ${chosen.title}`;
}

function choose(token) {
  chosen?.classList.remove("chosen");
  chosen = token;
  chosen.classList.add("chosen");
  describe();
}

function paint() {
  document.getElementById("shown").value = Number(slider.value).toFixed(2);
  const notch = Math.round(slider.value / slider.step);
  for (const { scale, advantages, tokens } of responses) {
    advantages[notch].forEach((advantage, index) => {
      const depth = 0.65 * Math.min(Math.abs(advantage) / scale, 1);
      const token = tokens[index];
      token.style.background = `rgb(${advantage < 0 ? "213 94 0" : "0 114 178"} / ${depth})`;
      token.title = `advantage ${advantage.toFixed(3)}, ${token.dataset.figures}`;
    });
  }
  describe();
}

// Tab stops at each response's first token, and the arrow keys move along the response.
for (const { cell, tokens } of responses) {
  tokens.forEach((token, index) => {
    token.tabIndex = index ? -1 : 0;
    token.addEventListener("focus", () => choose(token));
    token.addEventListener("click", () => choose(token));
  });
  cell.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || !tokens.includes(event.target) || event.altKey || event.metaKey) return;
    event.preventDefault();
    tokens[tokens.indexOf(event.target) + step]?.focus();
  });
}
slider.addEventListener("input", paint);
// After Back, a browser restores the slider, later than this script runs and with no event.
addEventListener("pageshow", () => setTimeout(paint));
paint();
