// Drives the SDK through Runs that are queued, and prints each change in what a page would show.
import { setTimeout as sleep } from "node:timers/promises";

import { ai, openChat, post, question } from "./sdk.mjs";

async function play(scene, { onQueued, resumeAfter, onQueuedAgain } = {}) {
  const shown = [];
  const look = (message) => {
    const waitsFor = message.metadata?.waits_for ?? null;
    if (waitsFor !== (shown.at(-1) ?? null)) shown.push(waitsFor);
    if (!waitsFor) return;
    onQueued?.(chat);
    onQueued = null;
  };
  const chat = openChat(scene, look);
  await chat.sendMessage(question(scene));
  const asked = chat.lastMessage.parts.find((part) => part.state === "approval-requested");
  if (asked) {
    await chat.addToolApprovalResponse({ id: asked.approval.id, approved: true });
    await chat.sendMessage();
  }
  if (resumeAfter !== undefined) {
    await sleep(resumeAfter);
    onQueued = onQueuedAgain;
    await chat.resumeStream();
  }
  const { messages, status } = chat;
  const valid = (await ai.safeValidateUIMessages({ messages })).success;
  return [scene, { shown, messages, status, valid }];
}

console.log(JSON.stringify(Object.fromEntries([
  await play("first"),
  await play("later"),
  await play("approved"),
  await play("resumed", {
    onQueued: (chat) => chat.stop(),
    resumeAfter: 0,
    onQueuedAgain: () => post("resumed", "stop"),
  }),
  // This page is away when the wait ends.
  await play("missed", { onQueued: (chat) => chat.stop(), resumeAfter: 2000 }),
  await play("stopped", { onQueued: () => post("stopped", "stop") }),
])));
