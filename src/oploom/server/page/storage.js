// Storage may be full or switched off. The page then works, and forgets on a reload.

function shelf(storageName) {
  return {
    load(name, fallback) {
      try {
        return JSON.parse(window[storageName].getItem(`oploom.${name}`)) ?? fallback;
      } catch {
        return fallback;
      }
    },
    save(name, value) {
      try {
        window[storageName].setItem(`oploom.${name}`, JSON.stringify(value));
      } catch {}
    },
  };
}

export const thisBrowser = shelf("localStorage");
export const thisTab = shelf("sessionStorage");
