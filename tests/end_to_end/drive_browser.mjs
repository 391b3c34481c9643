// node drive_browser.mjs CHROMIUM URL page|steps FOLDER: trains in a headless browser, and prints what it saw as JSON.

import { createRequire } from "node:module";

const { chromium } = createRequire(new URL("../../examples/browser/", import.meta.url))("playwright-core");
const [executablePath, url, job, folder] = process.argv.slice(2);

const jobs = {
  // Uses the page as a visitor does.
  async page(page) {
    await page.click("#train");
    await page.waitForSelector("circle");
    const drawnEarly = await page.locator("circle").count();
    await page.waitForSelector("#train:enabled", { timeout: 120_000 });
    const [download] = await Promise.all([page.waitForEvent("download"), page.click("#save")]);
    await download.saveAs(`${folder}/${download.suggestedFilename()}`);
    await page.screenshot({ path: `${folder}/page.png` });
    const dots = await page.$$eval("circle", (circles) =>
      circles.map((dot) => ({ loss: +dot.dataset.loss, branch: dot.classList[0], y: dot.cy.baseVal.value })),
    );
    return { drawnEarly, dots, status: await page.textContent("#status") };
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
