// Keeps the end of the conversation in view, unless the reader has scrolled up.

const view = document.getElementById("view");
const button = document.getElementById("latest");
let isFollowing = true;
let lastTop = 0;

function look() {
  const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 2;
  isFollowing = isAtEnd || (isFollowing && view.scrollTop >= lastTop);
  lastTop = view.scrollTop;
  button.hidden = isFollowing;
}

export function goToEnd() {
  view.scrollTop = view.scrollHeight;
  look();
}

export function following(change) {
  look(); // the scroll event may not have come yet
  change();
  if (isFollowing) goToEnd();
}

view.onscroll = look;
button.onclick = () => {
  goToEnd();
  view.focus();
};
new ResizeObserver(() => isFollowing && goToEnd()).observe(view);
