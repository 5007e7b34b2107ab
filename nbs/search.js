// The order of search results. Quarto hands each record of search.json to `Fuse`, whose own order knows neither names
// nor internal pages, and which finds several words only side by side. tools/search.py writes the records.
window.Fuse = class extends window.Fuse {
  records = [];

  add(record) {
    super.add(record);
    const heading = `${record.title} ${record.section} ${record.names.join(" ")}`.toLowerCase();
    const lowerNames = record.names.map((name) => name.toLowerCase());
    this.records.push({ item: record, lowerNames, heading, text: record.text.toLowerCase() });
  }

  search(query, { limit }) {
    const typed = query.match(/[\p{L}\p{N}_]+(\.[\p{L}\p{N}_]+)*/gu) ?? []; // `ju.fit()` is `ju.fit`
    const phrase = typed.join(" "), lower = phrase.toLowerCase(), words = lower.split(" ");
    if (!phrase) return [];
    const merits = ({ item, lowerNames, heading, text }) => [
      item.names.includes(phrase),
      lowerNames.includes(lower),
      [item.title, item.section].some((title) => title.toLowerCase() === lower),
      item.section.toLowerCase().includes(lower),
      words.filter((word) => heading.includes(word)).length,
      text.split(lower).length,
    ];
    const exact = this.records
      .filter(({ heading, text }) => words.every((word) => heading.includes(word) || text.includes(word)))
      .map((record) => ({ item: record.item, merits: merits(record) }))
      .sort((a, b) => b.merits.map((merit, i) => merit - a.merits[i]).find(Boolean) ?? 0);
    const hits = exact.length ? exact : super.search(phrase); // Fuse forgives a slip in a long word
    const internal = ({ item }) => item.href.startsWith("internals/");
    return hits.sort((a, b) => internal(a) - internal(b)).slice(0, limit);
  }
};
