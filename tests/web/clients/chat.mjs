// Drives the SDK through each scene of one step, and prints what it ends up holding.
import { openChat, post, question } from "./sdk.mjs";

async function play(scene, { onText, resume } = {}) {
  const seen = {};
  const look = (message) => {
    if (!message.parts.some((part) => part.text === "Old")) return;
    onText?.(chat);
    onText = null;
  };
  const chat = openChat(scene, look, {
    onFinish: ({ finishReason }) => (seen.finish = finishReason),
  });
  await chat.sendMessage(question(scene));
  if (resume) {
    const resumed = chat.resumeStream();
    onText = () => post(scene, resume);
    await resumed;
  }
  const { messages, status, error } = chat;
  return [scene, { ...seen, messages, status, error: error?.message }];
}

console.log(JSON.stringify(Object.fromEntries([
  await play("plain"),
  await play("tool"),
  await play("rewritten"),
  await play("cut"),
  await play("rejected"),
  await play("steered", { onText: () => post("steered", "steer") }),
  await play("stopped", { onText: () => post("stopped", "stop") }),
  await play("resumed", { onText: (chat) => chat.stop(), resume: "steer" }),
])));
