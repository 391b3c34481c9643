// node drive_browser.mjs CHROMIUM URL JOB FOLDER: trains in a headless browser, and prints what it saw as JSON.

import { createRequire } from "node:module";

const { chromium } = createRequire(new URL("../../examples/browser/", import.meta.url))("playwright-core");
const [executablePath, url, job, folder] = process.argv.slice(2);

const statusIs = (page, start) => page.waitForSelector(`#status:text-matches("^${start}")`, { timeout: 120_000 });

const jobs = {
  // Uses the page as a visitor with a keyboard does: trains, stops, continues, saves and reloads.
  async page(page) {
    await statusIs(page, "Ready");
    const seen = { saveAtFirst: await page.isEnabled("#save"), accuracyAtFirst: await page.textContent("#accuracy") };
    await page.press("#train", "Enter");
    await page.waitForSelector("circle");
    await page.keyboard.press("Enter");
    await statusIs(page, "Stopped after");
    seen.stopped = { dots: await page.locator("circle").count(), status: await page.textContent("#status") };
    await page.keyboard.press("Enter");
    await statusIs(page, "Finished");
    seen.focus = await page.evaluate(() => document.activeElement.id);
    const [download] = await Promise.all([page.waitForEvent("download"), page.click("#save")]);
    await download.saveAs(`${folder}/${download.suggestedFilename()}`);
    await page.screenshot({ path: `${folder}/page.png`, fullPage: true });
    for (const id of ["status", "saved", "accuracy"]) seen[id] = await page.textContent(`#${id}`);
    seen.captions = await page.locator("figcaption").allTextContents();
    seen.dots = await page.$$eval("circle", (circles) =>
      circles.map((dot) => ({ loss: +dot.dataset.loss, branch: dot.classList[0], y: dot.cy.baseVal.value })),
    );
    await page.reload();
    await statusIs(page, "Ready");
    return { ...seen, saveAfterReload: await page.isEnabled("#save") };
  },

  // Draws very small losses on a phone's screen.
  async phone(page) {
    await page.setViewportSize({ width: 360, height: 640 });
    await statusIs(page, "Ready");
    return page.evaluate(async () => {
      const chart = document.getElementById("chart");
      (await import("./chart.js")).draw(chart, [50, 1e-3, 1e-4, 1e-6, 0].map((loss) => ({ loss, branch: "dark" })), 5);
      const boxes = [...chart.querySelectorAll("text:not([transform])")].map((text) => text.getBoundingClientRect());
      return {
        heights: [...chart.querySelectorAll("circle")].map((dot) => dot.cy.baseVal.value),
        smallestLabel: Math.min(...boxes.map((box) => box.height)),
        rightmost: Math.max(document.documentElement.scrollWidth, ...boxes.map((box) => box.right)),
      };
    });
  },

  // Reloads the page while one download fails, and gives the status for each.
  async failures(page) {
    await statusIs(page, "Ready");
    page.removeAllListeners("pageerror");
    const failures = {
      "state.safetensors": (route) => route.abort(),
      "held-out.safetensors": (route) => route.fulfill({ body: "<!doctype html>" }),
      "step.onnx": (route) => route.fulfill({ status: 404 }),
      "ort-wasm-simd-threaded.wasm": (route) => route.abort(),
      "ort.wasm.bundle.min.mjs": (route) => route.abort(),
    };
    const seen = {};
    for (const [name, fail] of Object.entries(failures)) {
      await page.route(`**/${name}`, fail);
      await page.reload();
      seen[name] = await (await statusIs(page, "Stopped")).textContent();
      await page.unrouteAll();
    }
    return seen;
  },

  // Steps through the data of any model, without the page's controls.
  steps: (page) =>
    page.evaluate(async () => {
      const training = await (await import("./training.js")).Training.load();
      const losses = [];
      for (const batch of training.batches(8)) losses.push((await training.step(batch)).loss.data[0]);
      return losses;
    }),
};

const args = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage({ viewport: { width: 800, height: 720 } });
  const failed = new Promise((_, reject) => page.on("pageerror", reject));
  const done = page.goto(url).then(() => jobs[job](page));
  console.log(JSON.stringify(await Promise.race([failed, done])));
} finally {
  await browser.close();
}
